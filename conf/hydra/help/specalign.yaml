# The text of --help. tests/cli/test_help.py checks that every stage, preset and key named here exists.
defaults:
  - default

template: |
  specalign trains, measures and exports drafters for speculative decoding.

    python -m specalign
        runs the quickstart: every stage, on small models and the bundled prompts
    python -m specalign run_dir=runs/a target.model=ORG/BIG data.path=prompts.csv serve=vllm
        runs every stage on your model and prompts, for your engine, and writes runs/a/report.html
    python -m specalign run_dir=runs/a target.model=ORG/BIG budget=45m
        trains the best drafter that this time buys; with no prompts, the target writes its own
    torchrun --nproc-per-node 4 -m specalign preset=llama3.3-70b run_dir=runs/b
        runs every stage on eight GPUs, of which vLLM takes four (docs/clusters.md covers SLURM)

  Stages: each first builds the inputs that it lacks. Generation and training resume if stopped.
    stage=plan                   estimates time, memory and disk, and says whether the run fits
    stage=download               fetches the models and prompts that an offline job needs
    stage=generate               has the target answer the prompts; the answers are the training corpus
    stage=eagle                  trains an EAGLE drafter on the target's hidden states
    stage=medusa                 trains Medusa heads on the target's last hidden state
    stage=dspark                 trains DSpark, DFlash or DFlash 2, which draft a block in one pass
    stage=mtp                    tunes the multi-token-prediction head that the target ships with
    stage=distill                distils the target into a small draft model
    stage=import                 adds a published drafter to the run
    stage=evaluate               measures acceptance and speed, audits exactness, and recommends a drafter
    stage=export                 writes each drafter in the layouts that the engines load
    stage=all                    generates, trains, evaluates and exports (the default)

  Common settings, as key=value. A run remembers its models, data and generation settings.
    run_dir=runs/a               the folder that holds everything that the run writes
    preset=qwen3-8b              ready-made settings: quickstart, llama3.1-8b, qwen3-8b or llama3.3-70b
    budget=45m                   the time for the whole command; it chooses what you leave unset
    serve=vllm                   where the drafter will run: specalign, vllm, sglang or llamacpp
    methods=[eagle,medusa]       the methods to train when the stage trains several
    name=eagle-long              the name of the drafter to train, evaluate or export
    overwrite=true               allows replacing work that was made with other settings
    tracker=none                 turns off logging to wandb
    target.model=ORG/BIG         the model to speed up: a Hub id, a folder or a PEFT adapter
    target.engine=vllm           has vLLM run the target: for answers, hidden states and timing
    vllm.command=PATH            the vllm program, if it is in another environment
    draft.model=ORG/SMALL        the draft model to distil; it is also measured untrained
    imported.model=ORG/EAGLE3    the published drafter to import
    data.path=prompts.jsonl      the prompts: a file, a folder, a glob or a Hub data set
    data.max_rows=5000           reads only this many rows of the prompts
    data.describe=SQL            steers the prompts that the target writes for itself
    generate.max_new_tokens=512  the longest answer in the corpus
    generate.temperature=0.7     the temperature of those answers; best set as in production
    generate.server.url=URL      an OpenAI-compatible server that writes the answers instead
    train.epochs=5               passes over the corpus, in place of each method's default
    train.learning_rate=2e-4     the peak learning rate, in place of each method's default
    train.strategy=zero2         single on one rank; zero2 or zero3 on several
    train.warm_start=FOLDER      a checkpoint or an export to continue training from
    eagle.unroll_steps=5         the depth of EAGLE-3's training-time test
    eval.path=other.jsonl        the prompts to report on, in place of held-out ones
    eval.shapes=[auto,chain:5]   draft shapes to measure besides the chain; replaces the default
    plan.gpus=8                  the number of GPUs to estimate for, in place of this machine

  --config-name FILE.yaml reads settings from a file of your own, and -m sweeps over key=a,b.
  docs/configuration.md explains every setting. This prints them all, with their defaults:
    python -m specalign --cfg job

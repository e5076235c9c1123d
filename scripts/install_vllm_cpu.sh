#!/usr/bin/env bash
# Installs vLLM for tests on an x86 CPU with AVX2, and writes FOLDER/vllm, the program to give as vllm.command.
#
#   scripts/install_vllm_cpu.sh FOLDER
#
# PyPI's wheel has vLLM's Python code and only GPU kernels, so the CPU kernels are compiled from its source release.
# The result takes head sizes 64 and 128, and is far too slow to say anything about speed. It needs g++ and .venv.
set -euo pipefail
release=0.36.0
project=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mkdir -p "$1" && cd "$1" && pwd)

wanted=$(cksum < "$0")
[ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || exit 0

path_of() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('$2'))"; }
install() { "$folder/env/bin/pip" install -q --no-warn-conflicts "$@"; }

# The environment takes torch, Triton and whatever else suits it from the project's.
"$project/.venv/bin/python" -m venv --clear "$folder/env"
shared_packages=$(path_of "$project/.venv" purelib)
own_packages=$(path_of "$folder/env" purelib)
echo "$shared_packages" > "$own_packages/project.pth"

# pip runs the source release's setup.py before it keeps the file.
install torch==2.13.0 'setuptools>=78,<81' setuptools-rust setuptools-scm wheel
build=$(mktemp -d "$folder/build.XXXXXX")
trap 'rm -rf "$build"' EXIT
cd "$build"
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$release \
    "$folder/env/bin/pip" download -q --no-build-isolation --no-deps --no-binary vllm "vllm==$release"
tar -xf "vllm-$release.tar.gz" --strip-components 1 "vllm-$release/csrc" "vllm-$release/requirements"

install torch==2.13.0 numba==0.65.0 -r requirements/common.txt
install --no-deps "vllm==$release" torchvision==0.28.0

# Some model files import torchvision, which registers CUDA ops that a CPU build of torch lacks.
truncate -s 0 "$own_packages/torchvision/_meta_registrations.py"
# A CPU build of torch cannot pin the memory into which hidden states are copied.
sed -i '/pin_memory=True/s/True/False/' \
    "$own_packages/vllm/distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py"
# vllm_cpu.py has the engine forked.
sed -i '/"VLLM_WORKER_MULTIPROC_METHOD"\] = "spawn"/d' "$own_packages/vllm/platforms/cpu.py"

cd csrc/cpu
sed -i -E '/^HEAD_DIMS_32 =/s/=.*/= [64, 128]/; /^HEAD_DIMS_16 =/s/=.*/= []/' generate_cpu_attn_dispatch.py
"$folder/env/bin/python" generate_cpu_attn_dispatch.py
# The ops that need oneDNN are left out, since vLLM's build would clone it. Linear layers then use PyTorch's.
sed -i '/release oneDNN handlers/,/&dynamic_scaled_int8_quant);/d' torch_bindings.cpp

# Most of a file's compile time goes on torch's headers, so files whose private names do not clash are compiled as one.
compile() {
    local object=$1.o
    printf '#include "%s.cpp"\n' "$@" | g++ -x c++ -c -o "${object##*/}" - -std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c \
        -DNDEBUG -DTORCH_EXTENSION_NAME=_C_AVX2 -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -I. -I.. \
        "-I$(path_of "$folder/env" include)" "-I$shared_packages/torch/include"{,/torch/csrc/api/include}
}
compile torch_bindings utils cpu_isa spec_decode_utils activation layernorm pos_encoding sampling_kernels \
    topk_topp_exact fp8_quant cpu_attn mamba_cpu cpu_fused_moe mla_decode dynamic_4bit_int_moe_cpu
compile sgl-kernels/fla
g++ -shared -fopenmp -o "$own_packages/vllm/_C_AVX2.abi3.so" ./*.o \
    "-L$shared_packages/torch/lib" "-Wl,-rpath,$shared_packages/torch/lib" -lc10 -ltorch -ltorch_cpu

cat > "$folder/vllm" <<SCRIPT
#!/usr/bin/env bash
exec $(printf '%q ' "$folder/env/bin/python" "$project/scripts/vllm_cpu.py")"\$@"
SCRIPT
chmod +x "$folder/vllm"
echo "$wanted" > "$folder/installed"

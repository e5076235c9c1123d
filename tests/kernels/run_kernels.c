/* Calls every function of the kernel library on fixed pseudo-random inputs, and writes the results as raw floats.
 *
 * Usage: run_kernels NUM_THREADS. test_arm.py compares the output of an Arm build with that of an x86 build.
 * The exit status is 1 if a row's result depends on what it is batched with.
 */
#include <stdio.h>

#include "library.c"

static int64_t num_threads;
static int depends_on_batch;

/* Returns values from -1 to 1 with this many bits each, which are the same on any CPU. */
static float *random_floats(int64_t count, int num_bits)
{
    static uint64_t state = 1;
    float *values = malloc(count * sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        values[i] = ldexpf(state >> (64 - num_bits), 1 - num_bits) - 1;
    }
    return values;
}

static float *zeros(int64_t count) { return calloc(count, sizeof(float)); }

static void emit(const float *values, int64_t count) { fwrite(values, sizeof(float), count, stdout); }

static Matrix random_matrix(int64_t out_features, int64_t in_features, int64_t weight_bytes)
{
    const int64_t count = out_features * in_features;
    float *weight = random_floats(count, weight_bytes == 4 ? 24 : 8);
    for (int64_t i = 0; i < count; i++)
        weight[i] *= weight_bytes == 1 ? 128 : 0.125f;
    emit(&(float){fits_bf16((uint32_t *)weight, count, num_threads)}, 1);

    Matrix matrix = {NULL, random_floats(out_features, 24), NULL, in_features, out_features, weight_bytes};
    if (weight_bytes == 1) {
        float *scales = random_floats(out_features, 24);
        for (int64_t i = 0; i < out_features; i++)
            scales[i] /= 1024;
        matrix.scales = scales;
    }
    matrix.panels = calloc(NUM_SLABS, strides_of(&matrix).slab);
    pack(&matrix, (uint32_t *)weight, num_threads);
    return matrix;
}

static void run_linear_layers(int64_t out_features, int64_t in_features, int64_t weight_bytes)
{
    const Matrix matrix = random_matrix(out_features, in_features, weight_bytes);
    for (int64_t num_rows = 1; num_rows <= 26; num_rows++) {
        const float *x = random_floats(num_rows * in_features, 24);
        float *y = zeros(num_rows * out_features);
        linear(&matrix, x, y, num_rows, num_threads);
        emit(y, num_rows * out_features);

        float *alone = zeros(out_features);
        linear(&matrix, x, alone, 1, num_threads);
        depends_on_batch |= memcmp(alone, y, out_features * sizeof(float)) != 0;
    }
}

/* Runs a layer with grouped heads on two sequences: a prompt, and then a tree of four nodes. */
static void run_decoder_layer(int64_t head_size, int64_t window, int64_t query_weight_bytes)
{
    enum { WIDTH = 70, MLP_WIDTH = 45, CAPACITY = 32, PROMPT = 21, NODES = 4 };
    const Layer layer = {
        .q = random_matrix(4 * head_size, WIDTH, query_weight_bytes),
        .k = random_matrix(2 * head_size, WIDTH, 2),
        .v = random_matrix(2 * head_size, WIDTH, 4),
        .o = random_matrix(WIDTH, 4 * head_size, 2),
        .gate = random_matrix(MLP_WIDTH, WIDTH, 2),
        .up = random_matrix(MLP_WIDTH, WIDTH, 4),
        .down = random_matrix(WIDTH, MLP_WIDTH, 2),
        .attention_norm = random_floats(WIDTH, 24),
        .mlp_norm = random_floats(WIDTH, 24),
        .q_norm = random_floats(head_size, 24),
        .k_norm = random_floats(head_size, 24),
        .head_size = head_size,
        .epsilon = 1e-6f,
        .attention_scale = 0.5f,
    };
    const LayerCall call = {&layer, zeros(4 * CAPACITY * head_size), zeros(4 * CAPACITY * head_size), window};
    const int64_t slots[] = {1, 0};
    const float *cos = random_floats(2 * PROMPT * head_size, 24);
    const float *sin = random_floats(2 * PROMPT * head_size, 24);
    float *y = zeros(2 * PROMPT * WIDTH);

    const ForwardPass prompt = {2, PROMPT, PROMPT, PROMPT, CAPACITY, slots, (int64_t[]){0, 0}, NULL, cos, sin};
    decoder_layers(&call, 1, &prompt, random_floats(2 * PROMPT * WIDTH, 24), y, num_threads);
    emit(y, 2 * PROMPT * WIDTH);

    const char masks[2][NODES][NODES] = {
        {{1}, {1, 1}, {1, 0, 1}, {1, 0, 1, 1}},
        {{1}, {1, 1}, {1, 1, 1}, {1, 0, 0, 1}},
    };
    const int64_t lengths[] = {PROMPT, 5};
    const ForwardPass tree = {2, NODES, NODES, PROMPT + NODES, CAPACITY, slots, lengths, (char *)masks, cos, sin};
    const float *x = random_floats(2 * NODES * WIDTH, 24);
    const LayerCall next = {&layer, zeros(4 * CAPACITY * head_size), zeros(4 * CAPACITY * head_size), window};
    const LayerCall twice[] = {call, next};
    decoder_layers(twice, 2, &tree, x, y, num_threads);
    emit(y, 2 * NODES * WIDTH);

    /* One sequence's tree is a single tile, of which each thread has its own copy. */
    ForwardPass first_sequence = tree;
    first_sequence.batch_size = 1;
    float *alone = zeros(NODES * WIDTH);
    decoder_layers(twice, 2, &first_sequence, x, alone, num_threads);
    depends_on_batch |= memcmp(alone, y, NODES * WIDTH * sizeof(float)) != 0;
}

static void run_loss(int64_t vocab_size)
{
    enum { ROWS = 5 };
    const Loss loss = {1, 0.5f, 0.25f, 0.5f, 0.5f, 1, 3, -30, 1e-6f};
    const float *student = random_floats(ROWS * vocab_size, 24);
    const float *teacher = random_floats(ROWS * vocab_size, 24);
    const float *offsets = random_floats(vocab_size, 24);
    const float ones[ROWS] = {1, 1, 1, 1, 1};
    const int64_t labels[ROWS] = {0, 1, 2, 1, vocab_size - 1};

    float losses[ROWS], overlaps[ROWS];
    int64_t ranks[ROWS];
    float *gradient = zeros(ROWS * vocab_size);
    divergence(&loss, student, teacher, offsets, ones, ones, labels, losses, overlaps, ranks, gradient, ROWS, vocab_size,
               num_threads);

    emit(losses, ROWS);
    emit(overlaps, ROWS);
    emit(gradient, ROWS * vocab_size);
    for (int row = 0; row < ROWS; row++)
        emit(&(float){ranks[row]}, 1);
}

static void run_shortlist(int64_t vocab_size, int64_t width)
{
    enum { ROWS = 3 };
    const float *weight = random_floats(vocab_size * width, 8);
    char *values = malloc(vocab_size * width);
    for (int64_t i = 0; i < vocab_size * width; i++)
        values[i] = (int8_t)(8 * weight[i]);

    /* With so few bits, every sum is exact, and so both builds have the same threshold. */
    const float *scales = random_floats(vocab_size, 8);
    const float *x = random_floats(ROWS * width, 8);
    float *logits = random_floats(ROWS * vocab_size, 8);
    rescore_shortlist(values, scales, x, logits, ROWS, vocab_size, width, num_threads);
    emit(logits, ROWS * vocab_size);
}

int main(int num_arguments, char **arguments)
{
    num_threads = atoi(arguments[1]);
    for (int64_t weight_bytes = 1; weight_bytes <= 4; weight_bytes *= 2) {
        run_linear_layers(17, 3, weight_bytes);
        run_linear_layers(50, 131, weight_bytes);
    }
    run_decoder_layer(64, 0, 2);
    run_decoder_layer(128, 0, 2);
    run_decoder_layer(22, 9, 1);
    run_loss(3);
    run_loss(301);
    run_shortlist(4096, 37);
    return depends_on_batch;
}

/* The functions that Python calls. One that allocates memory returns 0, or 1 if the allocation fails.
 *
 * Each puts its arguments in a struct, and has a team of threads run a function on that.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "divergence.h"
#include "layer.h"
#include "shortlist.h"

typedef struct {
    const uint32_t *weight;
    int64_t count;
    atomic_uint bits; /* those that are set in any weight */
} BitsWork;

static void collect_bits(void *arguments)
{
    BitsWork *work = arguments;
    const uint32_t *weight = work->weight;
    uint32_t bits = 0;
    FOR_SHARE(i, work->count)
        bits |= weight[i];
    atomic_fetch_or(&work->bits, bits);
}

/* Returns whether bf16 holds all of these fp32 weights exactly, which it does if their low 16 bits are zero. */
int fits_bf16(const uint32_t *weight, int64_t count, int64_t num_threads)
{
    BitsWork work = {weight, count, 0};
    run_on_team(collect_bits, &work, num_threads);
    return !(work.bits & 0xffff);
}

typedef struct {
    const Matrix *matrix;
    const uint32_t *weight;
} PackWork;

static void pack_panels(void *arguments)
{
    const PackWork *work = arguments;
    const Matrix matrix = *work->matrix;
    const uint32_t *weight = work->weight;
    const Strides strides = strides_of(&matrix);

    FOR_SHARE(panel, count_panels(&matrix))
        for (int64_t k = 0; k < matrix.in_features; k++) {
            uint32_t line[PANEL_COLUMNS];
            for (int64_t c = 0, column = panel * PANEL_COLUMNS; c < PANEL_COLUMNS; c++, column++)
                line[c] = column < matrix.out_features ? weight[column * matrix.in_features + k] : 0;

            /* bf16: the line's first half goes to the low 16 bits of each lane, and its second to the high bits. */
            for (int lane = 0; matrix.weight_bytes == 2 && lane < LANES; lane++)
                line[lane] = line[lane] >> 16 | line[LANES + lane];

            char *to = (char *)matrix.panels + panel * strides.panel;
            if (matrix.weight_bytes > 1) {
                memcpy(to + line_offset(k, strides.line, strides.slab), line, strides.line);
                continue;
            }

            int8_t *run = (int8_t *)to + line_offset(k - k % RUN_LINES, strides.line, strides.slab);
            for (int c = 0; c < PANEL_COLUMNS; c++) {
                float value;
                memcpy(&value, line + c, sizeof value);
                run[c * RUN_LINES + k % RUN_LINES] = value;
            }
        }
}

/* Packs fp32 weights [out_features][in_features] into the matrix's panels, and pads the last panel with zeros.
 * For int8 panels, the weights must already be whole numbers. */
void pack(const Matrix *matrix, const uint32_t *weight, int64_t num_threads)
{
    run_on_team(pack_panels, &(PackWork){matrix, weight}, num_threads);
}

typedef struct {
    const Matrix *matrix;
    const float *x;
    Tiles tiles;
    float *y;
    int64_t num_rows;
} LinearWork;

static void run_linear(void *arguments)
{
    const LinearWork *work = arguments;
    make_tiles(work->x, work->num_rows, work->matrix->in_features, &work->tiles);
    multiply(work->matrix, &work->tiles, work->num_rows, NULL, work->y);
}

/* Computes y = x W^T + bias, for x [num_rows][in_features]. */
int linear(const Matrix *matrix, const float *x, float *y, int64_t num_rows, int64_t num_threads)
{
    const int is_int8 = matrix->weight_bytes == 1;
    /* The extra byte is for zero rows, since malloc(0) may return null. */
    float *scratch = malloc(1 + tiles_size(num_rows, matrix->in_features, is_int8) * sizeof(float));
    if (!scratch)
        return 1;
    const Tiles tiles = tiles_in(scratch, num_rows, matrix->in_features, is_int8);
    run_on_team(run_linear, &(LinearWork){matrix, x, tiles, y, num_rows}, num_threads);
    free(scratch);
    return 0;
}

/* Replaces the best estimates in `logits` [num_rows][vocab_size] with the head's logits for x [num_rows][width]. */
void rescore_shortlist(const char *weights, const float *scales, const float *x, float *logits, int64_t num_rows,
                       int64_t vocab_size, int64_t width, int64_t num_threads)
{
    run_on_team(rescore, &(Shortlist){weights, scales, x, logits, num_rows, vocab_size, width}, num_threads);
}

typedef struct {
    const Loss *loss;
    const float *student, *teacher, *offsets, *coverage, *weights;
    const int64_t *labels;
    float *losses, *overlaps;
    int64_t *ranks;
    float *gradient;
    int64_t num_rows, vocab_size;
} DivergenceWork;

static void run_divergence(void *arguments)
{
    const DivergenceWork *work = arguments;
    FOR_BALANCED_SHARE(row, work->num_rows) {
        const int64_t start = row * work->vocab_size;
        const Distribution student = make_distribution(work->student + start, work->offsets, work->vocab_size);
        const Distribution teacher = make_distribution(work->teacher + start, work->offsets, work->vocab_size);
        work->losses[row] =
            row_divergence(work->loss, student, teacher, work->coverage[row], work->weights[row], work->labels[row],
                           work->overlaps + row, work->ranks + row, work->gradient + start);
    }
}

/* Computes each row's loss and gradient. The arrays are the fields of the two classes in ../divergence_types.py. */
void divergence(const Loss *loss, const float *student, const float *teacher, const float *offsets,
                const float *coverage, const float *weights, const int64_t *labels, float *losses, float *overlaps,
                int64_t *ranks, float *gradient, int64_t num_rows, int64_t vocab_size, int64_t num_threads)
{
    DivergenceWork work = {
        loss, student, teacher, offsets, coverage, weights, labels,
        losses, overlaps, ranks, gradient, num_rows, vocab_size,
    };
    run_on_team(run_divergence, &work, num_threads);
}

typedef struct {
    const LayerCall *call;
    const ForwardPass *pass;
    const float *x;
    float *y;

    /* Scratch space. */
    Tiles tiles;
    float *buffer_a, *buffer_b;
    float *scores; /* [threads][MAX_QUERIES][padded entries] */
    int32_t *entry_lists;
} LayerWork;

static void run_layer(void *arguments)
{
    const LayerWork *work = arguments;
    const ForwardPass *pass = work->pass;
    const Layer *layer = work->call->layer;
    const int64_t num_rows = pass->batch_size * pass->num_tokens;
    const int64_t hidden_size = layer->o.out_features;
    const int64_t mlp_size = layer->up.out_features;
    const int64_t input_width = layer->q.in_features;

    float *y = work->y;
    const Tiles *tiles = &work->tiles;
    float *buffer_a = work->buffer_a;
    float *buffer_b = work->buffer_b;
    float *q = buffer_b;
    float *k = q + num_rows * layer->q.out_features;
    float *v = k + num_rows * layer->k.out_features;
    float *scores = work->scores + thread_index() * MAX_QUERIES * padded_entries(pass);
    build_entry_lists(pass, work->entry_lists);

    /* Attention. */
    rms_norm_rows(work->x, layer->attention_norm, num_rows, input_width / hidden_size, hidden_size, layer->epsilon,
                  buffer_a);
    make_tiles(buffer_a, num_rows, input_width, tiles);
    multiply(&layer->q, tiles, num_rows, NULL, q);
    multiply(&layer->k, tiles, num_rows, NULL, k);
    multiply(&layer->v, tiles, num_rows, NULL, v);
    barrier();
    rope_and_cache(work->call, pass, q, k, v);
    attend_all(work->call, pass, q, work->entry_lists, scores, buffer_a);
    make_tiles(buffer_a, num_rows, layer->q.out_features, tiles);
    multiply(&layer->o, tiles, num_rows, input_width > hidden_size ? y : work->x, y);
    barrier();

    /* The MLP. */
    rms_norm_rows(y, layer->mlp_norm, num_rows, 1, hidden_size, layer->epsilon, buffer_a);
    make_tiles(buffer_a, num_rows, hidden_size, tiles);
    multiply(&layer->gate, tiles, num_rows, NULL, buffer_a);
    multiply(&layer->up, tiles, num_rows, NULL, buffer_b);
    barrier();
    silu_and_multiply(buffer_a, buffer_b, num_rows * mlp_size);
    make_tiles(buffer_a, num_rows, mlp_size, tiles);
    multiply(&layer->down, tiles, num_rows, y, y);
}

/* Runs one decoder layer. A row of x may be several hidden states side by side, as in EAGLE-3. The last one is then the
 * residual. Otherwise x and y may be the same array. */
static int decoder_layer(const LayerCall *call, const ForwardPass *pass, const float *x, float *y, int64_t num_threads)
{
    const Layer *layer = call->layer;
    const int64_t num_rows = pass->batch_size * pass->num_tokens;
    const int64_t hidden_size = layer->o.out_features;
    const int64_t mlp_size = layer->up.out_features;
    const int64_t qkv_width = layer->q.out_features + 2 * layer->k.out_features;
    const int64_t input_width = layer->q.in_features;
    const int64_t widest = max_int(max_int(input_width, mlp_size), qkv_width);
    const int64_t buffer_size = num_rows * widest;
    const int64_t scores_size = num_threads * MAX_QUERIES * padded_entries(pass);
    const int64_t num_entry_lists = pass->tree_mask ? num_rows : 1;
    const int64_t tiles_start = 2 * buffer_size + scores_size + num_entry_lists * padded_entries(pass);
    const int with_integers = has_int8_weights(layer);

    float *scratch = malloc((tiles_start + tiles_size(num_rows, widest, with_integers)) * sizeof(float));
    if (!scratch)
        return 1;
    LayerWork work = {
        .call = call,
        .pass = pass,
        .x = x,
        .y = y,
        .tiles = tiles_in(scratch + tiles_start, num_rows, widest, with_integers),
        .buffer_a = scratch,
        .buffer_b = scratch + buffer_size,
        .scores = scratch + 2 * buffer_size,
        .entry_lists = (int32_t *)(scratch + 2 * buffer_size + scores_size),
    };

    /* If the input is wider than the output, copy its residual part to y. */
    for (int64_t row = 0; input_width > hidden_size && row < num_rows; row++)
        memcpy(y + row * hidden_size, x + (row + 1) * input_width - hidden_size, hidden_size * sizeof(float));

    run_on_team(run_layer, &work, num_threads);
    free(scratch);
    return 0;
}

/* Runs decoder layers in order. The first reads x, and the others update y in place. */
int decoder_layers(const LayerCall *calls, int64_t num_layers, const ForwardPass *pass, const float *x, float *y,
                   int64_t num_threads)
{
    for (int64_t index = 0; index < num_layers; index++)
        if (decoder_layer(calls + index, pass, index ? y : x, y, num_threads))
            return 1;
    return 0;
}

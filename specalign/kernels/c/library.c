/* The functions that Python calls. One that allocates memory returns 0, or 1 if the allocation fails.
 *
 * Each puts its arguments in a struct, and has a team of threads run a function on that.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "decoder.h"
#include "divergence.h"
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
    float *tiles, *y;
    int64_t num_rows;
} LinearWork;

static void run_linear(void *arguments)
{
    const LinearWork *work = arguments;
    const Matrix *matrix = work->matrix;
    const Tiles tiles = tiles_in(work->tiles, work->num_rows, matrix->in_features, form_for(matrix));
    make_tiles(work->x, work->num_rows, matrix->in_features, &tiles);
    multiply(matrix, &tiles, work->num_rows, NULL, work->y);
}

/* Computes y = x W^T + bias, for x [num_rows][in_features]. */
int linear(const Matrix *matrix, const float *x, float *y, int64_t num_rows, int64_t num_threads)
{
    const int64_t size = tiles_size(num_rows, matrix->in_features, form_for(matrix));
    /* The extra byte is for zero rows, since malloc(0) may return null. */
    float *tiles = malloc(1 + size_of_copies(size, num_rows, num_threads) * sizeof(float));
    if (!tiles)
        return 1;
    run_on_team(run_linear, &(LinearWork){matrix, x, tiles, y, num_rows}, num_threads);
    free(tiles);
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

/* Runs decoder layers in order. The first reads x, and the others update y in place.
 * A row of x may be several hidden states side by side, as in EAGLE-3. The last one is then the residual. */
int decoder_layers(const LayerCall *calls, int64_t num_layers, const ForwardPass *pass, const float *x, float *y,
                   int64_t num_threads)
{
    DecoderWork work = {.calls = calls, .num_layers = num_layers, .pass = pass, .x = x, .y = y};
    for (int64_t index = 0; index < num_layers; index++) {
        work.widest = max_int(work.widest, widest_row(calls[index].layer));
        work.forms |= forms_for(calls[index].layer);
    }

    const int64_t num_rows = pass->batch_size * pass->num_tokens;
    const int64_t input_width = calls->layer->q.in_features;
    const int64_t hidden_size = calls->layer->o.out_features;
    const int64_t buffer_size = num_rows * work.widest;
    const int64_t normed_size = size_of_copies(num_rows * input_width, num_rows, num_threads);
    const int64_t all_tiles_size = size_of_copies(tiles_size(num_rows, work.widest, work.forms), num_rows, num_threads);
    const int64_t scores_size = num_threads * MAX_QUERIES * padded_entries(pass);
    const int64_t lists_size = (pass->tree_mask ? num_rows : 1) * padded_entries(pass);

    work.buffer_a = malloc((2 * buffer_size + normed_size + all_tiles_size + scores_size + lists_size) * sizeof(float));
    if (!work.buffer_a)
        return 1;
    work.buffer_b = work.buffer_a + buffer_size;
    work.normed = work.buffer_b + buffer_size;
    work.tiles = work.normed + normed_size;
    work.scores = work.tiles + all_tiles_size;
    work.entry_lists = (int32_t *)(work.scores + scores_size);

    /* If the input is wider than the output, copy its residual part to y. */
    for (int64_t row = 0; input_width > hidden_size && row < num_rows; row++)
        memcpy(y + row * hidden_size, x + (row + 1) * input_width - hidden_size, hidden_size * sizeof(float));

    run_on_team(run_layers, &work, num_threads);
    free(work.buffer_a);
    return 0;
}

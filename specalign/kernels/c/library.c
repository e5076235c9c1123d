/* The functions that Python calls. One that allocates memory returns 0, or 1 if the allocation fails. */
#include <omp.h>
#include <stdlib.h>

#include "divergence.h"
#include "layer.h"

/* Returns whether bf16 holds all of these fp32 weights exactly, which it does if their low 16 bits are zero. */
int fits_bf16(const uint32_t *weight, int64_t count, int64_t num_threads)
{
    uint32_t bits = 0;
#pragma omp parallel for reduction(| : bits) num_threads(num_threads)
    for (int64_t i = 0; i < count; i++)
        bits |= weight[i];
    return !(bits & 0xffff);
}

/* Packs fp32 weights [out_features][in_features] into the matrix's panels, and pads the last panel with zeros.
 * For int8 panels, the weights must already be whole numbers. */
void pack(const Matrix *matrix, const uint32_t *weight, int64_t num_threads)
{
    const Strides strides = strides_of(matrix);
#pragma omp parallel for num_threads(num_threads)
    for (int64_t column = 0; column < matrix->out_features; column += PANEL_COLUMNS)
        for (int64_t k = 0; k < matrix->in_features; k++) {
            uint32_t line[PANEL_COLUMNS];
            for (int64_t c = 0; c < PANEL_COLUMNS; c++)
                line[c] = column + c < matrix->out_features ? weight[(column + c) * matrix->in_features + k] : 0;

            /* bf16: the line's first half goes to the low 16 bits of each lane, and its second to the high bits. */
            for (int lane = 0; matrix->weight_bytes == 2 && lane < LANES; lane++)
                line[lane] = line[lane] >> 16 | line[LANES + lane];

            /* int8: each weight becomes one byte. */
            for (int c = 0; matrix->weight_bytes == 1 && c < PANEL_COLUMNS; c++) {
                float value;
                memcpy(&value, line + c, sizeof value);
                ((int8_t *)line)[c] = value;
            }

            const int64_t offset = column / PANEL_COLUMNS * strides.panel + line_offset(k, strides.line, strides.slab);
            memcpy((char *)matrix->panels + offset, line, strides.line);
        }
}

/* Computes y = x W^T + bias, for x [num_rows][in_features]. */
int linear(const Matrix *matrix, const float *x, float *y, int64_t num_rows, int64_t num_threads)
{
    /* The extra byte is for zero rows, since malloc(0) may return null. */
    float *tiles = malloc(1 + num_rows * matrix->in_features * sizeof(float));
    if (!tiles)
        return 1;
#pragma omp parallel num_threads(num_threads)
    {
        make_tiles(x, num_rows, matrix->in_features, tiles);
        multiply(matrix, tiles, num_rows, NULL, y);
    }
    free(tiles);
    return 0;
}

/* Computes each row's loss and gradient. The arrays are the fields of the two classes in ../divergence_types.py. */
void divergence(const Loss *loss, const float *student, const float *teacher, const float *offsets,
                const float *coverage, const float *weights, const int64_t *labels, float *losses, float *overlaps,
                int64_t *ranks, float *gradient, int64_t num_rows, int64_t vocab_size, int64_t num_threads)
{
#pragma omp parallel for schedule(guided) num_threads(num_threads)
    for (int64_t row = 0; row < num_rows; row++)
        losses[row] = row_divergence(loss, make_distribution(student + row * vocab_size, offsets, vocab_size),
                                     make_distribution(teacher + row * vocab_size, offsets, vocab_size), coverage[row],
                                     weights[row], labels[row], overlaps + row, ranks + row,
                                     gradient + row * vocab_size);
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
    const int64_t widest = input_width > mlp_size ? input_width : mlp_size;
    const int64_t buffer_size = num_rows * (widest > qkv_width ? widest : qkv_width);
    const int64_t padded_entries = pass->max_entries + 2 * LANES;

    /* One allocation holds the tiles, two activation buffers, each thread's attention scores, and the entry lists. */
    float *tiles =
        malloc((3 * buffer_size + (num_threads + (pass->tree_mask ? num_rows : 1)) * padded_entries) * sizeof(float));
    if (!tiles)
        return 1;
    float *buffer_a = tiles + buffer_size;
    float *buffer_b = buffer_a + buffer_size;
    int32_t *entry_lists = (int32_t *)(buffer_b + buffer_size + num_threads * padded_entries);
    float *q = buffer_b;
    float *k = q + num_rows * layer->q.out_features;
    float *v = k + num_rows * layer->k.out_features;

    /* If the input is wider than the output, copy its residual part to y. */
    for (int64_t row = 0; input_width > hidden_size && row < num_rows; row++)
        memcpy(y + row * hidden_size, x + (row + 1) * input_width - hidden_size, hidden_size * sizeof(float));

#pragma omp parallel num_threads(num_threads)
    {
        float *scores = buffer_b + buffer_size + omp_get_thread_num() * padded_entries;
        build_entry_lists(pass, entry_lists);

        /* Attention. */
        rms_norm_rows(x, layer->attention_norm, num_rows, input_width / hidden_size, hidden_size, layer->epsilon,
                      buffer_a);
        make_tiles(buffer_a, num_rows, input_width, tiles);
        multiply(&layer->q, tiles, num_rows, NULL, q);
        multiply(&layer->k, tiles, num_rows, NULL, k);
        multiply(&layer->v, tiles, num_rows, NULL, v);
#pragma omp barrier
        rope_and_cache(call, pass, q, k, v);
        attend_all(call, pass, q, entry_lists, scores, buffer_a);
        make_tiles(buffer_a, num_rows, layer->q.out_features, tiles);
        multiply(&layer->o, tiles, num_rows, input_width > hidden_size ? y : x, y);
#pragma omp barrier

        /* The MLP. */
        rms_norm_rows(y, layer->mlp_norm, num_rows, 1, hidden_size, layer->epsilon, buffer_a);
        make_tiles(buffer_a, num_rows, hidden_size, tiles);
        multiply(&layer->gate, tiles, num_rows, NULL, buffer_a);
        multiply(&layer->up, tiles, num_rows, NULL, buffer_b);
#pragma omp barrier
        silu_and_multiply(buffer_a, buffer_b, num_rows * mlp_size);
        make_tiles(buffer_a, num_rows, mlp_size, tiles);
        multiply(&layer->down, tiles, num_rows, y, y);
    }
    free(tiles);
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

/* What Python calls. A function that needs memory returns 0, or 1 when there is none. */
#include <omp.h>
#include <stdlib.h>

#include "divergence.h"
#include "layer.h"

int fits_bf16(const uint32_t *weight, int64_t count, int64_t num_threads)
{
    uint32_t bits = 0;
#pragma omp parallel for reduction(| : bits) num_threads(num_threads)
    for (int64_t i = 0; i < count; i++)
        bits |= weight[i];
    return !(bits & 0xffff);
}

/* Fills the panels from fp32 weights [width][depth]. Columns past the width become zeros.
 * For int8 panels they are whole numbers. */
void pack(const Matrix *matrix, const uint32_t *weight, int64_t num_threads)
{
    const Strides strides = strides_of(matrix);
#pragma omp parallel for num_threads(num_threads)
    for (int64_t column = 0; column < matrix->width; column += COLUMNS)
        for (int64_t k = 0; k < matrix->depth; k++) {
            uint32_t line[COLUMNS];
            for (int64_t c = 0; c < COLUMNS; c++)
                line[c] = column + c < matrix->width ? weight[(column + c) * matrix->depth + k] : 0;
            for (int lane = 0; matrix->weight_bytes == 2 && lane < LANES; lane++)
                line[lane] = line[lane] >> 16 | line[LANES + lane];
            for (int c = 0; matrix->weight_bytes == 1 && c < COLUMNS; c++) {
                float whole;
                memcpy(&whole, line + c, sizeof whole);
                ((int8_t *)line)[c] = whole;
            }
            const int64_t at = column / COLUMNS * strides.panel + line_offset(k, strides.line, strides.slab);
            memcpy((char *)matrix->panels + at, line, strides.line);
        }
}

int linear(const Matrix *matrix, const float *x, float *y, int64_t num_rows, int64_t num_threads)
{
    float *tiles = malloc(1 + num_rows * matrix->depth * sizeof(float));
    if (!tiles)
        return 1;
#pragma omp parallel num_threads(num_threads)
    {
        make_tiles(x, num_rows, matrix->depth, tiles);
        multiply(matrix, tiles, num_rows, NULL, y);
    }
    free(tiles);
    return 0;
}

void divergence(const Loss *loss, const float *student, const float *teacher, const float *offsets,
                const float *coverage, const float *weights, const int64_t *labels, float *losses, float *overlaps,
                int64_t *ranks, float *gradient, int64_t num_rows, int64_t size, int64_t num_threads)
{
#pragma omp parallel for schedule(guided) num_threads(num_threads)
    for (int64_t row = 0; row < num_rows; row++)
        losses[row] = row_divergence(loss, normalised(student + row * size, offsets, size),
                                     normalised(teacher + row * size, offsets, size), coverage[row], weights[row],
                                     labels[row], overlaps + row, ranks + row, gradient + row * size);
}

/* A row of x may be several times as wide as one of y, as EAGLE-3's is. Its last part is then the residual. */
int decoder_layer(const Layer *layer, const Pass *pass, const float *x, float *y, int64_t num_threads)
{
    const int64_t num_rows = pass->batch_size * pass->num_tokens, width = layer->o.width, inner = layer->up.width;
    const int64_t attention_width = layer->q.width + 2 * layer->k.width;
    const int64_t depth = layer->q.depth, widest = depth > inner ? depth : inner;
    const int64_t part = num_rows * (widest > attention_width ? widest : attention_width);
    const int64_t num_slots = pass->start + pass->num_tokens + 2 * LANES;
    float *tiles = malloc((3 * part + (num_threads + (pass->mask ? num_rows : 1)) * num_slots) * sizeof(float));
    if (!tiles)
        return 1;
    float *first = tiles + part, *second = first + part;
    int32_t *lists = (int32_t *)(second + part + num_threads * num_slots);
    float *q = second, *k = q + num_rows * layer->q.width, *v = k + num_rows * layer->k.width;
    for (int64_t row = 0; depth > width && row < num_rows; row++)
        memcpy(y + row * width, x + (row + 1) * depth - width, width * sizeof(float));
#pragma omp parallel num_threads(num_threads)
    {
        float *scores = second + part + omp_get_thread_num() * num_slots;
        list_all(pass, lists);
        normalise_rows(x, layer->attention_norm, num_rows, depth / width, width, layer->epsilon, first);
        make_tiles(first, num_rows, depth, tiles);
        multiply(&layer->q, tiles, num_rows, NULL, q);
        multiply(&layer->k, tiles, num_rows, NULL, k);
        multiply(&layer->v, tiles, num_rows, NULL, v);
#pragma omp barrier
        place(layer, pass, q, k, v);
        attend_all(layer, pass, q, lists, scores, first);
        make_tiles(first, num_rows, layer->q.width, tiles);
        multiply(&layer->o, tiles, num_rows, depth > width ? y : x, y);
#pragma omp barrier
        normalise_rows(y, layer->feed_forward_norm, num_rows, 1, width, layer->epsilon, first);
        make_tiles(first, num_rows, width, tiles);
        multiply(&layer->gate, tiles, num_rows, NULL, first);
        multiply(&layer->up, tiles, num_rows, NULL, second);
#pragma omp barrier
        activate(first, second, num_rows * inner);
        make_tiles(first, num_rows, inner, tiles);
        multiply(&layer->down, tiles, num_rows, y, y);
    }
    free(tiles);
    return 0;
}

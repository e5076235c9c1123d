/* y = x W^T for a few rows of x, at the speed of reading W once.
 *
 * W is stored as panels of 2 * LANES output columns, in the order they are read. bf16 weights sit two to a
 * 32-bit lane, so a shift and a mask widen them exactly. All arithmetic is fp32, and every output is summed in
 * the same order however many rows there are: a token's result does not depend on what it is batched with.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define TILE_ROWS 12 /* two accumulators a row must fit in the vector registers */
#else
#define LANES 8
#define TILE_ROWS 6
#endif
#define COLUMNS (2 * LANES)
#define BLOCK_BYTES (384 * 1024) /* this much of x stays in L2 while the panels pass */
#define PREFETCH_BYTES 4096

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* x is [depth][rows]. `rows` and `bf16` are constants at each call site, so the loops over them unroll. */
static inline __attribute__((always_inline)) void
tile(const int rows, const int bf16, const float *x, const char *panel, int64_t depth, float out[][COLUMNS])
{
    floats left[TILE_ROWS], right[TILE_ROWS];
    for (int r = 0; r < rows; r++)
        left[r] = right[r] = (floats){0};
    for (int64_t k = 0; k < depth; k++, x += rows, panel += COLUMNS * (bf16 ? 2 : 4)) {
        floats a, b;
        __builtin_prefetch(panel + PREFETCH_BYTES, 0, 2);
        if (bf16) {
            words pair = *(const words *)panel;
            a = (floats)(pair << 16);
            b = (floats)(pair & 0xffff0000u);
        } else {
            __builtin_prefetch(panel + PREFETCH_BYTES + 64, 0, 2);
            a = ((const floats *)panel)[0];
            b = ((const floats *)panel)[1];
        }
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            left[r] += a * x[r];
            right[r] += b * x[r];
        }
    }
    for (int r = 0; r < rows; r++) {
        *(floats *)out[r] = left[r];
        *(floats *)(out[r] + LANES) = right[r];
    }
}

static void any_tile(int rows, int bf16, const float *x, const char *panel, int64_t depth, float out[][COLUMNS])
{
#define CASE(n) case n: if (bf16) tile(n, 1, x, panel, depth, out); else tile(n, 0, x, panel, depth, out); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if TILE_ROWS > 6
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
    }
}

/* Returns 0, or 1 when out of memory. */
int panel_linear(const float *x, const char *panels, float *y, int64_t num_rows, int64_t depth, int64_t width,
                 int bf16, int num_threads)
{
    if (num_rows == 0)
        return 0;
    const int64_t num_tiles = (num_rows + TILE_ROWS - 1) / TILE_ROWS;
    const int64_t num_panels = (width + COLUMNS - 1) / COLUMNS;
    const int64_t panel_bytes = depth * COLUMNS * (bf16 ? 2 : 4);
    const int64_t block_tiles = 3 + BLOCK_BYTES / (TILE_ROWS * depth * 4);
    float *tiles = malloc(num_rows * depth * sizeof(float));
    if (!tiles)
        return 1;
#define FIRST_ROW(t) ((t) * num_rows / num_tiles)
#pragma omp parallel num_threads(num_threads)
    {
#pragma omp for schedule(static)
        for (int64_t t = 0; t < num_tiles; t++) {
            const int64_t first = FIRST_ROW(t), rows = FIRST_ROW(t + 1) - first;
            for (int64_t r = 0; r < rows; r++)
                for (int64_t k = 0; k < depth; k++)
                    tiles[first * depth + k * rows + r] = x[(first + r) * depth + k];
        }
        for (int64_t block = 0; block < num_tiles; block += block_tiles) {
#pragma omp for schedule(static) nowait
            for (int64_t p = 0; p < num_panels; p++) {
                const int64_t columns = p + 1 < num_panels ? COLUMNS : width - p * COLUMNS;
                for (int64_t t = block; t < block + block_tiles && t < num_tiles; t++) {
                    const int64_t first = FIRST_ROW(t), rows = FIRST_ROW(t + 1) - first;
                    float out[TILE_ROWS][COLUMNS];
                    any_tile(rows, bf16, tiles + first * depth, panels + p * panel_bytes, depth, out);
                    for (int64_t r = 0; r < rows; r++)
                        memcpy(y + (first + r) * width + p * COLUMNS, out[r], columns * sizeof(float));
                }
            }
        }
    }
    free(tiles);
    return 0;
}

/* Defines the layout of a linear layer's packed weights W: [slab][panel][stripe][line of a run][column].
 *
 * - A panel is the weights of PANEL_COLUMNS outputs.
 * - A line is a panel's weights for one input. In bf16, two weights share a 32-bit lane, and a shift or a mask widens
 *   them exactly.
 * - The slabs are NUM_SLABS regions that lie far apart, because memory is read faster from several places at once.
 * - A panel's lines go to the slabs in turn, in runs of RUN_LINES. A stripe is one run in every slab.
 * - In int8 the last two axes are swapped, so that a column's two weights of a run are adjacent.
 */
#pragma once
#include "vectors.h"

/* Two accumulators for each row must fit in the vector registers. AVX2 has 16, and AVX-512 and NEON have 32. */
#define TILE_ROWS (LANES == 8 ? 6 : 12)
#if TILE_ROWS == 6
#define FOR_EACH_TILE_SIZE(F) F(1) F(2) F(3) F(4) F(5) F(6)
#else
#define FOR_EACH_TILE_SIZE(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12)
#endif
#define PANEL_COLUMNS (2 * LANES)
#define PREFETCH_BYTES (128 * LANES) /* how far ahead to prefetch: 32 lines of bf16 weights */
#define NUM_SLABS 4
#define RUN_LINES 2
#define STRIPE_LINES (NUM_SLABS * RUN_LINES)

/* A packed linear layer. ../linear.py mirrors this struct. */
typedef struct {
    const char *panels;
    const float *bias, *scales; /* may be null */
    int64_t in_features, out_features;
    int64_t weight_bytes; /* 1 for int8, 2 for bf16, and 4 for fp32 */
} Matrix;

/* The size in bytes of a line, of a panel's part in one slab, and of a slab. */
typedef struct {
    int64_t line, panel, slab;
} Strides;

INLINE int64_t count_panels(const Matrix *matrix) { return (matrix->out_features + PANEL_COLUMNS - 1) / PANEL_COLUMNS; }

INLINE Strides strides_of(const Matrix *matrix)
{
    const int64_t line = PANEL_COLUMNS * matrix->weight_bytes;
    const int64_t panel = (matrix->in_features + STRIPE_LINES - 1) / STRIPE_LINES * RUN_LINES * line;
    return (Strides){line, panel, count_panels(matrix) * panel};
}

/* Returns the offset in bytes from the start of a panel to its line for input k. */
INLINE int64_t line_offset(int64_t k, int64_t line_bytes, int64_t slab_bytes)
{
    return k / RUN_LINES % NUM_SLABS * slab_bytes + (k / STRIPE_LINES * RUN_LINES + k % RUN_LINES) * line_bytes;
}

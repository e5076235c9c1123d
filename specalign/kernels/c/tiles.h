/* Copies the input x of a linear layer into the form that the kernels read: tiles of up to TILE_ROWS rows.
 *
 * The threads of a team share the work, and its result. But if x is a single tile, as in decoding, each thread makes
 * its own copy. That takes no longer, needs no barrier, and leaves the copy in the cache of the core that reads it.
 */
#pragma once
#include "int8_linear.h"
#include "panels.h"
#include "threads.h"

#define CACHE_LINE_FLOATS 16

/* The forms of x that are needed, as bits. */
enum { TRANSPOSED = 1, INTEGERS = 2 };

/* A form that is not needed has null pointers. */
typedef struct {
    float *transposed; /* each tile as [in_features][its rows] */
    IntegerRows integers;
} Tiles;

INLINE int form_for(const Matrix *matrix) { return matrix->weight_bytes == 1 ? INTEGERS : TRANSPOSED; }

INLINE int64_t count_tiles(int64_t num_rows) { return (num_rows + TILE_ROWS - 1) / TILE_ROWS; }

/* Returns a tile's first row. Rows are shared out evenly: 8 make two tiles of 4, not one of 6 and a slow one of 2. */
INLINE int64_t first_row(int64_t tile, int64_t num_rows) { return tile * num_rows / count_tiles(num_rows); }

INLINE int has_copy_per_thread(int64_t num_rows) { return count_tiles(num_rows) == 1; }

/* Returns the floats from one thread's copy of `size` floats to the next. The gap keeps them off one cache line. */
INLINE int64_t copy_stride(int64_t size, int64_t num_rows)
{
    return has_copy_per_thread(num_rows) ? size + CACHE_LINE_FLOATS : 0;
}

/* Returns the floats that all the copies take. */
INLINE int64_t size_of_copies(int64_t size, int64_t num_rows, int64_t num_threads)
{
    return size + (num_threads - 1) * copy_stride(size, num_rows);
}

INLINE float *own_copy(float *memory, int64_t size, int64_t num_rows)
{
    return memory + thread_index() * copy_stride(size, num_rows);
}

/* Returns the size, in floats, of one copy of the tiles of any x up to [num_rows][width]. */
INLINE int64_t tiles_size(int64_t num_rows, int64_t width, int forms)
{
    return num_rows * ((forms & TRANSPOSED ? width : 0) + (forms & INTEGERS ? 1 + padded_width(width) / 2 : 0));
}

/* Returns the tiles that this thread reads. `memory` holds all the copies. */
INLINE Tiles tiles_in(float *memory, int64_t num_rows, int64_t width, int forms)
{
    float *next = own_copy(memory, tiles_size(num_rows, width, forms), num_rows);
    Tiles tiles = {0};
    if (forms & TRANSPOSED) {
        tiles.transposed = next;
        next += num_rows * width;
    }
    if (forms & INTEGERS)
        tiles.integers = (IntegerRows){.values = (int16_t *)(next + num_rows), .steps = next};
    return tiles;
}

INLINE void interleave_rows(const float *restrict from, const int64_t rows, int64_t width, float *restrict to)
{
    for (int64_t k = 0; k < width; k++)
        for (int64_t r = 0; r < rows; r++)
            to[k * rows + r] = from[r * width + k];
}

static void make_tile(const float *x, int64_t first, int64_t rows, int64_t width, const Tiles *tiles)
{
    const IntegerRows *integers = &tiles->integers;
    for (int64_t row = first; integers->values && row < first + rows; row++)
        integers->steps[row] = round_row(x + row * width, width, integers->values + row * padded_width(width));

    if (!tiles->transposed)
        return;

    /* With a constant number of rows, the compiler interleaves whole vectors. */
#define CASE(n)                                                                          \
    case n:                                                                              \
        interleave_rows(x + first * width, n, width, tiles->transposed + first * width); \
        break;
    switch (rows) { FOR_EACH_TILE_SIZE(CASE) }
#undef CASE
}

/* Makes the tiles of x [num_rows][width]. Every thread of a team must call this. */
static void make_tiles(const float *x, int64_t num_rows, int64_t width, const Tiles *tiles)
{
    if (has_copy_per_thread(num_rows)) {
        make_tile(x, 0, num_rows, width, tiles);
        return;
    }

    FOR_SHARE(tile, count_tiles(num_rows)) {
        const int64_t first = first_row(tile, num_rows);
        make_tile(x, first, first_row(tile + 1, num_rows) - first, width, tiles);
    }
    barrier();
}

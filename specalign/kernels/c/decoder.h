/* Runs consecutive decoder layers on one team of threads, from the steps in layer.h. */
#pragma once
#include "layer.h"

/* The layers' inputs, and their scratch space. */
typedef struct {
    const LayerCall *calls;
    int64_t num_layers;
    const ForwardPass *pass;
    const float *x;
    float *y;

    int64_t widest; /* of the rows that any layer computes */
    int forms;      /* of the tiles that any layer needs */

    float *buffer_a, *buffer_b; /* [rows][widest] */
    float *normed, *tiles;      /* with a copy for each thread, where `has_copy_per_thread` */
    float *scores;              /* [threads][MAX_QUERIES][padded entries] */
    int32_t *entry_lists;
} DecoderWork;

static int64_t widest_row(const Layer *layer)
{
    const int64_t qkv_width = layer->q.out_features + 2 * layer->k.out_features;
    return max_int(max_int(layer->q.in_features, layer->up.out_features), qkv_width);
}

/* Runs one layer from x to `work->y`, which may be the same array. */
static void run_layer(const DecoderWork *work, const LayerCall *call, const float *x)
{
    const ForwardPass *pass = work->pass;
    const Layer *layer = call->layer;
    const int64_t num_rows = pass->batch_size * pass->num_tokens;
    const int64_t hidden_size = layer->o.out_features;
    const int64_t input_width = layer->q.in_features;

    const Tiles tiles = tiles_in(work->tiles, num_rows, work->widest, work->forms);
    float *normed = own_copy(work->normed, num_rows * work->calls->layer->q.in_features, num_rows);
    float *scores = work->scores + thread_index() * MAX_QUERIES * padded_entries(pass);
    float *y = work->y;

    /* Attention. */
    float *q = work->buffer_b;
    float *k = q + num_rows * layer->q.out_features;
    float *v = k + num_rows * layer->k.out_features;
    float *attended = work->buffer_a;
    rms_norm_rows(x, layer->attention_norm, num_rows, input_width / hidden_size, hidden_size, layer->epsilon, normed);
    make_tiles(normed, num_rows, input_width, &tiles);
    multiply(&layer->q, &tiles, num_rows, NULL, q);
    multiply(&layer->k, &tiles, num_rows, NULL, k);
    multiply(&layer->v, &tiles, num_rows, NULL, v);
    barrier();
    rope_and_cache(call, pass, q, k, v);
    attend_all(call, pass, q, work->entry_lists, scores, attended);
    make_tiles(attended, num_rows, layer->q.out_features, &tiles);
    multiply(&layer->o, &tiles, num_rows, input_width > hidden_size ? y : x, y);
    barrier();

    /* The MLP. */
    float *gate = work->buffer_a;
    float *up = work->buffer_b;
    rms_norm_rows(y, layer->mlp_norm, num_rows, 1, hidden_size, layer->epsilon, normed);
    make_tiles(normed, num_rows, hidden_size, &tiles);
    multiply(&layer->gate, &tiles, num_rows, NULL, gate);
    multiply(&layer->up, &tiles, num_rows, NULL, up);
    silu_and_multiply(&layer->gate, num_rows, gate, up);
    make_tiles(gate, num_rows, layer->up.out_features, &tiles);
    multiply(&layer->down, &tiles, num_rows, y, y);
    barrier();
}

/* Every thread of a team must call this. */
static void run_layers(void *arguments)
{
    const DecoderWork *work = arguments;
    build_entry_lists(work->pass, work->entry_lists);
    for (int64_t index = 0; index < work->num_layers; index++)
        run_layer(work, work->calls + index, index ? work->y : work->x);
}

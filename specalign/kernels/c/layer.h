/* The steps of a pre-norm decoder layer: RMS norm, RoPE, attention over a KV cache, and a SiLU-gated MLP.
 *
 * decoder.h puts them together. A function that shares a loop must be called by every thread of a
 * team. A row is one token of one sequence. ../layer.py mirrors the structs.
 */
#pragma once
#include "attention.h"
#include "linear.h"

typedef struct {
    Matrix q, k, v, o, gate, up, down;
    const float *attention_norm, *mlp_norm;
    const float *q_norm, *k_norm; /* may be null */
    int64_t head_size;
    float epsilon, attention_scale;
} Layer;

/* The fields follow `StepLayout` in ../attention_inputs.py. */
typedef struct {
    int64_t batch_size, num_tokens;
    int64_t num_nodes;              /* entries after `lengths`; the last `num_tokens` of them are this pass's tokens */
    int64_t max_entries;            /* the longest of `lengths`, plus `num_nodes` */
    int64_t capacity;               /* entries in a slot */
    const int64_t *slots, *lengths; /* [batch] */
    const char *tree_mask;          /* [batch, tokens, nodes]. Null means causal. */
    const float *cos, *sin;         /* [batch, tokens, head size] */
} ForwardPass;

/* A layer and its part of the KV cache. */
typedef struct {
    const Layer *layer;
    float *keys, *values; /* [slots, key heads, capacity, head size] */
    int64_t window;       /* the sliding window, or 0 */
} LayerCall;

/* Returns the forms of their inputs that the layer's matrices need. */
static int forms_for(const Layer *layer)
{
    const Matrix *matrices[] = {&layer->q, &layer->k, &layer->v, &layer->o, &layer->gate, &layer->up, &layer->down};
    int forms = 0;
    for (int i = 0; i < 7; i++)
        forms |= form_for(matrices[i]);
    return forms;
}

/* Returns where one key head of one sequence starts in the KV cache. */
INLINE int64_t head_offset(const Layer *layer, const ForwardPass *pass, int64_t sequence, int64_t key_head)
{
    return (pass->slots[sequence] * layer->k.out_features + key_head * layer->head_size) * pass->capacity;
}

/* Returns the entry of its slot in which a token is cached. */
INLINE int64_t entry_of(const ForwardPass *pass, int64_t sequence, int64_t token)
{
    return pass->lengths[sequence] + pass->num_nodes - pass->num_tokens + token;
}

INLINE int64_t padded_entries(const ForwardPass *pass) { return pass->max_entries + 2 * LANES; }

static void rms_norm(const float *x, const float *weight, int64_t width, float epsilon, float *y)
{
    floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES)
        squares += load_up_to(x + i, width - i) * load_up_to(x + i, width - i);
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);

    for (int64_t i = 0; i < width; i++)
        y[i] = weight[i] * (x[i] * scale);
}

/* Normalises every row. A row is `num_parts` vectors of `width` values, and each part has separate norm weights.
 * Where `has_copy_per_thread`, y must be this thread's own. */
static void rms_norm_rows(const float *x, const float *weight, int64_t num_rows, int64_t num_parts, int64_t width,
                          float epsilon, float *y)
{
    if (has_copy_per_thread(num_rows)) {
        for (int64_t part = 0; part < num_rows * num_parts; part++)
            rms_norm(x + part * width, weight + part % num_parts * width, width, epsilon, y + part * width);
        return;
    }

    FOR_SHARE(part, num_rows * num_parts)
        rms_norm(x + part * width, weight + part % num_parts * width, width, epsilon, y + part * width);
    barrier();
}

/* Applies the query or key norm, if there is one, and then RoPE to one head, in place. */
static void apply_rope(const Layer *layer, float *head, const float *norm, const float *cos, const float *sin)
{
    const int64_t half = layer->head_size / 2;
    if (norm)
        rms_norm(head, norm, layer->head_size, layer->epsilon, head);

    for (int64_t i = 0; i < half; i++) {
        const float low = head[i];
        const float high = head[half + i];
        head[i] = low * cos[i] - high * sin[i];
        head[half + i] = high * cos[half + i] + low * sin[half + i];
    }
}

/* Applies RoPE to the queries and the keys in place, and writes the keys and the values to the KV cache. */
static void rope_and_cache(const LayerCall *call, const ForwardPass *pass, float *q, float *k, const float *v)
{
    const Layer *layer = call->layer;
    const int64_t head_size = layer->head_size;
    const int64_t kv_width = layer->k.out_features;
    FOR_SHARE(row, pass->batch_size * pass->num_tokens) {
        const int64_t sequence = row / pass->num_tokens;
        const int64_t token = row % pass->num_tokens;
        const int64_t rope_offset = row * head_size;

        for (int64_t column = 0; column < layer->q.out_features; column += head_size)
            apply_rope(layer, q + row * layer->q.out_features + column, layer->q_norm, pass->cos + rope_offset,
                       pass->sin + rope_offset);

        for (int64_t head = 0; head < kv_width / head_size; head++) {
            const int64_t from = row * kv_width + head * head_size;
            const int64_t to = head_offset(layer, pass, sequence, head) + entry_of(pass, sequence, token) * head_size;
            apply_rope(layer, k + from, layer->k_norm, pass->cos + rope_offset, pass->sin + rope_offset);
            memcpy(call->keys + to, k + from, head_size * sizeof(float));
            memcpy(call->values + to, v + from, head_size * sizeof(float));
        }
    }
    barrier();
}

/* Lists the entries that one token of a tree attends to, and returns how many there are.
 * Entries after the token's are not looked at, since no node attends to a later one. */
static int64_t list_visible_entries(const ForwardPass *pass, int64_t row, int32_t *entries)
{
    const int64_t sequence = row / pass->num_tokens;
    const int64_t length = pass->lengths[sequence];
    const int64_t own_entry = entry_of(pass, sequence, row % pass->num_tokens);
    const char *sees_node = pass->tree_mask + row * pass->num_nodes;

    int64_t count = 0;
    for (int64_t entry = 0; entry <= own_entry; entry++) {
        /* A masked entry does not advance the count, so the next entry overwrites it. */
        entries[count] = entry;
        count += entry < length || sees_node[entry - length];
    }
    return count;
}

/* Builds the lists of visible entries. Each list starts with its length.
 * With a tree mask there is one for each row. Without one, every token uses the start of a single list: 0, 1, 2... */
static void build_entry_lists(const ForwardPass *pass, int32_t *entry_lists)
{
    if (!pass->tree_mask) {
        FOR_SHARE(entry, pass->max_entries)
            entry_lists[1 + entry] = entry;
        return;
    }

    const int64_t stride = 1 + pass->max_entries;
    FOR_SHARE(row, pass->batch_size * pass->num_tokens)
        entry_lists[row * stride] = list_visible_entries(pass, row, entry_lists + row * stride + 1);
}

/* Computes attention for every query head of every row. `scores` [MAX_QUERIES][padded entries] is this thread's. */
static void attend_all(const LayerCall *call, const ForwardPass *pass, const float *q, const int32_t *entry_lists,
                       float *scores, float *out)
{
    const Layer *layer = call->layer;
    const int64_t list_stride = pass->tree_mask ? 1 + pass->max_entries : 0;
    const int64_t head_size = layer->head_size;
    const int64_t num_heads = layer->q.out_features / head_size;
    const int64_t group_size = layer->q.out_features / layer->k.out_features; /* query heads for each key head */

    FOR_BALANCED_SHARE(sequence_and_head, pass->batch_size * num_heads) {
        const int64_t sequence = sequence_and_head / num_heads;
        const int64_t head = sequence_and_head % num_heads;
        const int64_t cache_offset = head_offset(layer, pass, sequence, head / group_size);
        Query queries[MAX_QUERIES];
        for (int64_t token = 0; token < pass->num_tokens; token++) {
            const int64_t row = sequence * pass->num_tokens + token;
            const int32_t *list = entry_lists + row * list_stride;
            const int64_t num_visible = pass->tree_mask ? list[0] : entry_of(pass, sequence, token) + 1;
            /* The list is the token's sequence in order, so a sliding window is its last part. */
            const int64_t count = call->window ? min_int(num_visible, call->window) : num_visible;

            const int64_t offset = row * layer->q.out_features + head * head_size;
            const int place = token % MAX_QUERIES;
            queries[place] = (Query){q + offset, list + 1 + num_visible - count, count,
                                     scores + place * padded_entries(pass), out + offset};
            if (place == MAX_QUERIES - 1 || token == pass->num_tokens - 1)
                attend(queries, place + 1, call->keys + cache_offset, call->values + cache_offset, head_size,
                       layer->attention_scale);
        }
    }
    barrier();
}

/* Replaces `gate`, the output of `matrix`, with SiLU(gate) * up.
 * A thread takes the panels that it took in `multiply`, so there need be no barrier before this. */
static void silu_and_multiply(const Matrix *matrix, int64_t num_rows, float *gate, const float *up)
{
    const int64_t width = matrix->out_features;
    FOR_SHARE(panel, count_panels(matrix))
        for (int64_t row = 0; row < num_rows; row++)
            for (int64_t half = 0, c = panel * PANEL_COLUMNS; half < 2 && c < width; half++, c += LANES) {
                const int64_t i = row * width + c;
                const floats x = load_up_to(gate + i, width - c);
                const floats e = exp_negative((floats)((words)x | 0x80000000u)); /* e^-|x|, by setting the sign bit */
                const floats sigmoid = select_lanes((words)(x < 0), e, (floats){0} + 1) / (1 + e);
                store_up_to(gate + i, x * sigmoid * load_up_to(up + i, width - c), width - c);
            }
    barrier();
}

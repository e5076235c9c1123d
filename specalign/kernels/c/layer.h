/* The steps of a pre-norm decoder layer: RMS norm, RoPE, attention over a KV cache, and a SiLU-gated MLP.
 *
 * `decoder_layer` in library.c puts them together. A function with `omp for` must be called by every thread of a
 * parallel region. A row is one token of one sequence. ../layer.py mirrors the structs.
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

typedef struct {
    int64_t batch_size, num_tokens;
    const float *cos, *sin; /* [batch, tokens, head size] */
    int64_t rotary_stride;  /* between sequences; 0 if they share `cos` and `sin` */
    const void *mask;       /* [batch, tokens, start + tokens]. Null means causal. */
    int64_t mask_stride;    /* between sequences; 0 if they share the mask */
    int64_t mask_is_float;  /* a visible slot is then 0. Otherwise the mask is boolean, and it is true. */
    float *keys, *values;   /* the KV cache: [batch, key heads, capacity, head size] */
    int64_t batch_stride, head_stride;
    int64_t start; /* the cache slot of the first token */
} ForwardPass;

static void rms_norm(const float *x, const float *weight, int64_t width, float epsilon, float *y)
{
    floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES)
        squares += load_up_to(x + i, width - i) * load_up_to(x + i, width - i);
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);

    for (int64_t i = 0; i < width; i++)
        y[i] = weight[i] * (x[i] * scale);
}

/* Normalises every row. A row is `num_parts` vectors of `width` values, and each part has separate norm weights. */
static void rms_norm_rows(const float *x, const float *weight, int64_t num_rows, int64_t num_parts, int64_t width,
                          float epsilon, float *y)
{
#pragma omp for schedule(static)
    for (int64_t part = 0; part < num_rows * num_parts; part++)
        rms_norm(x + part * width, weight + part % num_parts * width, width, epsilon, y + part * width);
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
static void rope_and_cache(const Layer *layer, const ForwardPass *pass, float *q, float *k, const float *v)
{
    const int64_t head_size = layer->head_size;
    const int64_t kv_width = layer->k.out_features;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < pass->batch_size * pass->num_tokens; row++) {
        const int64_t sequence = row / pass->num_tokens;
        const int64_t token = row % pass->num_tokens;
        const int64_t rope_offset = sequence * pass->rotary_stride + token * head_size;

        for (int64_t column = 0; column < layer->q.out_features; column += head_size)
            apply_rope(layer, q + row * layer->q.out_features + column, layer->q_norm, pass->cos + rope_offset,
                       pass->sin + rope_offset);

        for (int64_t head = 0; head < kv_width / head_size; head++) {
            const int64_t from = row * kv_width + head * head_size;
            const int64_t to =
                sequence * pass->batch_stride + head * pass->head_stride + (pass->start + token) * head_size;
            apply_rope(layer, k + from, layer->k_norm, pass->cos + rope_offset, pass->sin + rope_offset);
            memcpy(pass->keys + to, k + from, head_size * sizeof(float));
            memcpy(pass->values + to, v + from, head_size * sizeof(float));
        }
    }
}

/* Lists the cache slots that one token attends to, and returns how many there are.
 * Slots after the token's are not looked at: no token attends to them, in a chain or in a tree. */
static int64_t list_visible_slots(const ForwardPass *pass, int64_t sequence, int64_t token, int32_t *slots)
{
    const int64_t mask_row = sequence * pass->mask_stride + token * (pass->start + pass->num_tokens);
    int64_t count = 0;
    for (int64_t slot = 0; slot <= pass->start + token; slot++) {
        /* A masked slot does not advance the count, so the next slot overwrites it. */
        slots[count] = slot;
        count += !pass->mask || (pass->mask_is_float ? ((const float *)pass->mask)[mask_row + slot] == 0
                                                     : ((const char *)pass->mask)[mask_row + slot] != 0);
    }
    return count;
}

/* Builds the lists of visible slots. Each list starts with its length.
 * With a mask there is one for each row. Without a mask, every token uses a prefix of the last token's list. */
static void build_slot_lists(const ForwardPass *pass, int32_t *slot_lists)
{
    const int64_t num_rows = pass->batch_size * pass->num_tokens;
    const int64_t stride = 1 + pass->start + pass->num_tokens;
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < (pass->mask ? num_rows : 1); row++) {
        const int64_t token = pass->mask ? row % pass->num_tokens : pass->num_tokens - 1;
        slot_lists[row * stride] =
            list_visible_slots(pass, row / pass->num_tokens, token, slot_lists + row * stride + 1);
    }
}

/* Computes attention for every query head of every row. `scores` is this thread's scratch space. */
static void attend_all(const Layer *layer, const ForwardPass *pass, const float *q, const int32_t *slot_lists,
                       float *scores, float *out)
{
    const int64_t list_stride = pass->mask ? 1 + pass->start + pass->num_tokens : 0;
    const int64_t head_size = layer->head_size;
    const int64_t num_heads = layer->q.out_features / head_size;
    const int64_t group_size = layer->q.out_features / layer->k.out_features; /* query heads for each key head */
#pragma omp for schedule(guided) collapse(2)
    for (int64_t sequence = 0; sequence < pass->batch_size; sequence++)
        for (int64_t head = 0; head < num_heads; head++)
            for (int64_t token = 0; token < pass->num_tokens; token++) {
                const int64_t offset = (sequence * pass->num_tokens + token) * layer->q.out_features + head * head_size;
                const int64_t cache_offset = sequence * pass->batch_stride + head / group_size * pass->head_stride;
                const int32_t *list = slot_lists + (sequence * pass->num_tokens + token) * list_stride;
                const int64_t num_slots = pass->mask ? list[0] : pass->start + token + 1;
                attend(q + offset, pass->keys + cache_offset, pass->values + cache_offset, list + 1, num_slots,
                       head_size, layer->attention_scale, scores, out + offset);
            }
}

/* Replaces `gate` with SiLU(gate) * up. */
static void silu_and_multiply(float *gate, const float *up, int64_t count)
{
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i += LANES) {
        const floats x = load_up_to(gate + i, count - i);
        const floats e = exp_negative((floats)((words)x | 0x80000000u)); /* e^-|x|, by setting the sign bit */
        const floats sigmoid = select_lanes((words)(x < 0), e, (floats){0} + 1) / (1 + e);
        store_up_to(gate + i, x * sigmoid * load_up_to(up + i, count - i), count - i);
    }
}

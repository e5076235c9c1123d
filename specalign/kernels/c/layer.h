/* A pre-norm decoder layer: RMS norm, rotary attention over a KV cache, RMS norm, and a SiLU-gated feed-forward.
 *
 * Every thread of a parallel region calls each function here. The structs are mirrored in ../layer.py.
 */
#pragma once
#include "attention.h"
#include "linear.h"

typedef struct {
    Matrix q, k, v, o, gate, up, down;
    const float *attention_norm, *feed_forward_norm, *q_norm, *k_norm; /* the last two may be null */
    int64_t head_size;
    float epsilon, scale;
} Layer;

typedef struct {
    int64_t batch_size, num_tokens;
    const float *cos, *sin; /* [batch, tokens, head size] */
    int64_t rotary_stride;
    const void *mask; /* [batch, tokens, start + tokens]: bools, or floats that are 0 where seen. Null is causal. */
    int64_t mask_stride, mask_is_float;
    float *keys, *values; /* [batch, heads, capacity, head size] */
    int64_t row_stride, head_stride;
    int64_t start; /* the slot of the first token */
} Pass;

static void normalise(const float *x, const float *weight, int64_t width, float epsilon, float *y)
{
    floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES)
        squares += load_some(x + i, width - i) * load_some(x + i, width - i);
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < width; i++)
        y[i] = weight[i] * (x[i] * scale);
}

/* A row has `num_parts` of that width, each with a norm of its own. */
static void normalise_rows(const float *x, const float *weight, int64_t num_rows, int64_t num_parts, int64_t width,
                           float epsilon, float *y)
{
#pragma omp for schedule(static)
    for (int64_t part = 0; part < num_rows * num_parts; part++)
        normalise(x + part * width, weight + part % num_parts * width, width, epsilon, y + part * width);
}

static void rotate(const Layer *layer, float *head, const float *norm, const float *cos, const float *sin)
{
    const int64_t half = layer->head_size / 2;
    if (norm)
        normalise(head, norm, layer->head_size, layer->epsilon, head);
    for (int64_t i = 0; i < half; i++) {
        const float low = head[i], high = head[half + i];
        head[i] = low * cos[i] - high * sin[i];
        head[half + i] = high * cos[half + i] + low * sin[half + i];
    }
}

/* Rotates the queries in place, and writes the keys and values to the cache. */
static void place(const Layer *layer, const Pass *pass, float *q, float *k, const float *v)
{
    const int64_t size = layer->head_size, width = layer->k.width;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < pass->batch_size * pass->num_tokens; row++) {
        const int64_t b = row / pass->num_tokens, t = row % pass->num_tokens, wave = b * pass->rotary_stride + t * size;
        for (int64_t column = 0; column < layer->q.width; column += size)
            rotate(layer, q + row * layer->q.width + column, layer->q_norm, pass->cos + wave, pass->sin + wave);
        for (int64_t head = 0; head < width / size; head++) {
            const int64_t from = row * width + head * size;
            const int64_t to = b * pass->row_stride + head * pass->head_stride + (pass->start + t) * size;
            rotate(layer, k + from, layer->k_norm, pass->cos + wave, pass->sin + wave);
            memcpy(pass->keys + to, k + from, size * sizeof(float));
            memcpy(pass->values + to, v + from, size * sizeof(float));
        }
    }
}

/* No token sees a later slot than its own, in a chain or in a tree. */
static int64_t list_visible(const Pass *pass, int64_t b, int64_t t, int32_t *slots)
{
    const int64_t line = b * pass->mask_stride + t * (pass->start + pass->num_tokens);
    int64_t count = 0;
    for (int64_t slot = 0; slot <= pass->start + t; slot++) {
        slots[count] = slot;
        count += !pass->mask || (pass->mask_is_float ? ((const float *)pass->mask)[line + slot] == 0
                                                     : ((const char *)pass->mask)[line + slot] != 0);
    }
    return count;
}

/* With a mask each token has a list, which starts with its length. Without one, all use a part of the same list. */
static void list_all(const Pass *pass, int32_t *lists)
{
    const int64_t num_rows = pass->batch_size * pass->num_tokens, stride = 1 + pass->start + pass->num_tokens;
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < (pass->mask ? num_rows : 1); row++) {
        const int64_t t = pass->mask ? row % pass->num_tokens : pass->num_tokens - 1;
        lists[row * stride] = list_visible(pass, row / pass->num_tokens, t, lists + row * stride + 1);
    }
}

static void attend_all(const Layer *layer, const Pass *pass, const float *q, const int32_t *lists, float *scores,
                       float *out)
{
    const int64_t stride = pass->mask ? 1 + pass->start + pass->num_tokens : 0;
    const int64_t size = layer->head_size, num_heads = layer->q.width / size, group = layer->q.width / layer->k.width;
#pragma omp for schedule(guided) collapse(2)
    for (int64_t b = 0; b < pass->batch_size; b++)
        for (int64_t head = 0; head < num_heads; head++)
            for (int64_t t = 0; t < pass->num_tokens; t++) {
                const int64_t at = (b * pass->num_tokens + t) * layer->q.width + head * size;
                const int64_t cached = b * pass->row_stride + head / group * pass->head_stride;
                const int32_t *list = lists + (b * pass->num_tokens + t) * stride;
                const int64_t count = pass->mask ? list[0] : pass->start + t + 1;
                attend(q + at, pass->keys + cached, pass->values + cached, list + 1, count, size, layer->scale, scores,
                       out + at);
            }
}

/* gate becomes SiLU(gate) * up. */
static void activate(float *gate, const float *up, int64_t count)
{
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i += LANES) {
        const floats x = load_some(gate + i, count - i), e = exp_negative((floats)((words)x | 0x80000000u));
        const floats sigmoid = select_lanes((words)(x < 0), e, (floats){0} + 1) / (1 + e);
        store_some(gate + i, x * sigmoid * load_some(up + i, count - i), count - i);
    }
}

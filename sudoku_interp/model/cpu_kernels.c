/* Dropout, and attention for short sequences and narrow heads. cpu_kernels.py builds this file
 * with D_HEAD and BFLOAT16 defined, and says why it exists.
 *
 * In attention, each lane of a vector holds one query, so a softmax never adds across lanes. Keys
 * that a whole block of queries cannot see are skipped. A backward pass computes the attention
 * pattern and the dropout mask again, so neither is stored. */

#include <float.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
/* A head's width, in whole vectors. */
#define WIDE ((D_HEAD + LANES - 1) / LANES)
/* How many keys `dots` takes at once. Its output needs room for a whole last group. */
#define GROUP 8
#define EACH(i, n) for (int i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") EACH(i, n)

const int lanes = LANES;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef union {
    float at[WIDE * LANES];
    Floats part[WIDE];
} Row;

#if BFLOAT16
typedef uint16_t Stored;
static inline float widened(Stored x) {
    union { uint32_t bits; float value; } wide = {(uint32_t)x << 16};
    return wide.value;
}
static inline Stored narrowed(float x) {
    union { float value; uint32_t bits; } wide = {x};
    return x != x ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
}
#else
typedef float Stored;
#define widened(x) (x)
#define narrowed(x) (x)
#endif

/* cpu_kernels.py and cpu_attention.py declare these two with the same fields. */
typedef struct {
    uint32_t seed, second_seed, drop_below;
    float kept_scale;
} Mask;

typedef struct {
    const Stored *q, *k, *v, *d_z; /* [batch, pos, head, d_head] */
    Stored *z, *d_q, *d_k, *d_v;
    const Floats *bias;     /* [#batch, #head, block, key] */
    const uint8_t *visible; /* [block, key]: whether any query of the block may see the key */
    int64_t bias_batch_stride, bias_head_stride, n_heads, n_queries, n_keys;
    Mask mask;
    float scale;
} Job;

static inline Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* e to the x, for x <= 0. Below e to the -40 it is zero, which keeps slow denormals away. */
static inline Floats exponential(Floats x) {
    const float rounder = 12582912; /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    Floats rounded = x * 1.44269504f + rounder, whole = rounded - rounder;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats taylor = r * (1.f / 720) + 1.f / 120;
    taylor = ((((taylor * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1) * r + 1;
    return where(x < -40, (Floats){0}, taylor * (Floats)(((Bits)rounded + 127) << 23));
}

/* Dropout's factor for each element of the vector at `place`: a hash of that and the seeds. */
static inline Floats kept(Mask mask, uint32_t place) {
    Bits x;
    UNROLLED(lane, LANES) x[lane] = lane;
    x += place * LANES + mask.seed;
    x = (x ^ x >> 16) * 0x7feb352du + mask.second_seed;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return where((x ^ x >> 16) < mask.drop_below, (Floats){0}, (Floats){0} + mask.kept_scale);
}

void drop(const Mask *given, const Stored *restrict x, Stored *restrict out, int64_t size) {
    const Mask mask = *given;
    Floats factors[16];
    for (int64_t at = 0; at < size; at += 16 * LANES) {
        EACH(i, 16) factors[i] = kept(mask, at / LANES + i);
        const int count = size - at < 16 * LANES ? size - at : 16 * LANES;
        EACH(i, count) out[at + i] = narrowed(widened(x[at + i]) * ((float *)factors)[i]);
    }
}

static inline void load(Row *restrict rows, const Stored *from, int n, int64_t stride, float scale) {
    if (D_HEAD % LANES) memset(rows, 0, n * sizeof(Row));
    EACH(i, n) {
        __builtin_prefetch(from + i * stride + 2 * D_HEAD, 0, 2); /* A later head's row. */
        EACH(d, D_HEAD) rows[i].at[d] = widened(from[i * stride + d]) * scale;
    }
}

static inline void store(Stored *restrict to, const Row *rows, int n, int64_t stride, float scale) {
    EACH(i, n) EACH(d, D_HEAD) to[i * stride + d] = narrowed(rows[i].at[d] * scale);
}

/* out[i] is the dot product of each of the LANES `block` rows with rows[keys[i]]. */
static inline void dots(Floats *out, const Row *block, const Row *rows, const int *keys, int n) {
    Floats across[D_HEAD];
    EACH(d, D_HEAD) UNROLLED(lane, LANES) across[d][lane] = block[lane].at[d];
    for (int first = 0; first < n; first += GROUP) {
        Floats sums[GROUP] = {{0}};
        const float *row[GROUP];
        UNROLLED(i, GROUP) row[i] = rows[keys[first + i < n ? first + i : first]].at;
        UNROLLED(d, D_HEAD) UNROLLED(i, GROUP) sums[i] += across[d] * row[i][d];
        UNROLLED(i, GROUP) out[first + i] = sums[i];
    }
}

/* block[lane] is the sum over i of weights[i][lane] * rows[keys[i]]. */
static inline void mix(Row *block, const Floats *weights, const Row *rows, const int *keys, int n) {
    const int most = LANES < 8 ? LANES : 8;
    EACH(w, WIDE) for (int first = 0; first < LANES; first += most) {
        Floats sums[8] = {{0}};
        EACH(i, n) UNROLLED(lane, most)
            sums[lane] += ((const float *)&weights[i])[first + lane] * rows[keys[i]].part[w];
        UNROLLED(lane, most) block[first + lane].part[w] = sums[lane];
    }
}

/* rows[keys[i]] gains the sum over lanes of weights[i][lane] * block[lane]. */
static inline void spread(Row *rows, const Floats *weights, const Row *block, const int *keys, int n) {
    EACH(w, WIDE) {
        Floats own[LANES];
        UNROLLED(lane, LANES) own[lane] = block[lane].part[w];
        EACH(i, n) {
            Floats sums[4] = {rows[keys[i]].part[w]};
            UNROLLED(lane, LANES) sums[lane % 4] += ((const float *)&weights[i])[lane] * own[lane];
            rows[keys[i]].part[w] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
    }
}

/* A query whose keys are all masked gets a pattern of zeros. */
static inline void softmax(Floats *scores, const Floats *bias, const int *keys, int n) {
    Floats peak = (Floats){0} - FLT_MAX, other = peak, total = {0};
    EACH(i, n) {
        /* Two running maxima take turns, so that neither waits for the comparison before it. */
        Floats score = scores[i] += bias[keys[i]], higher = where(score > other, score, other);
        other = peak, peak = higher;
    }
    peak = where(other > peak, other, peak);
    EACH(i, n) total += scores[i] = exponential(scores[i] - peak);
    Floats inverse = where(total == 0, total, 1 / total);
    EACH(i, n) scores[i] *= inverse;
}

static void one_head(const Job *job, int64_t example, int64_t head) {
    const int n_keys = job->n_keys, n_blocks = (job->n_queries + LANES - 1) / LANES;
    const int64_t stride = job->n_heads * D_HEAD, key_at = example * n_keys * stride + head * D_HEAD;
    Row k[n_keys], v[n_keys], d_k[n_keys], d_v[n_keys], q[LANES], d_z[LANES], out[LANES];
    Floats pattern[n_keys + GROUP], d_scores[n_keys + GROUP], used[n_keys];
    int keys[n_keys];
    const Mask mask = job->mask;
    load(k, job->k + key_at, n_keys, stride, 1);
    load(v, job->v + key_at, n_keys, stride, 1);
    if (job->d_z) memset(d_k, 0, sizeof d_k), memset(d_v, 0, sizeof d_v);

    EACH(block, n_blocks) {
        const int left = job->n_queries - block * LANES, count = left < LANES ? left : LANES;
        const int64_t at = (example * job->n_queries + block * LANES) * stride + head * D_HEAD;
        const int64_t bias_at = example * job->bias_batch_stride + head * job->bias_head_stride;
        const uint32_t place = ((example * job->n_heads + head) * n_blocks + block) * n_keys;
        int n = 0;
        EACH(key, n_keys) keys[n] = key, n += job->visible[block * n_keys + key];
        if (count < LANES) memset(q, 0, sizeof q), memset(d_z, 0, sizeof d_z);

        load(q, job->q + at, count, stride, job->scale);
        dots(pattern, q, k, keys, n);
        softmax(pattern, job->bias + bias_at + block * n_keys, keys, n);
        if (mask.drop_below) EACH(i, n) used[i] = pattern[i] * kept(mask, place + keys[i]);
        const Floats *weights = mask.drop_below ? used : pattern;
        if (!job->d_z) {
            mix(out, weights, v, keys, n);
            store(job->z + at, out, count, stride, 1);
            continue;
        }
        load(d_z, job->d_z + at, count, stride, 1);
        spread(d_v, weights, d_z, keys, n);
        dots(d_scores, d_z, v, keys, n);
        Floats mean = {0};
        EACH(i, n) mean += d_scores[i] *= weights[i];
        EACH(i, n) d_scores[i] -= pattern[i] * mean;
        spread(d_k, d_scores, q, keys, n);
        mix(out, d_scores, k, keys, n);
        store(job->d_q + at, out, count, stride, job->scale);
    }
    if (job->d_z) {
        store(job->d_k + key_at, d_k, n_keys, stride, 1);
        store(job->d_v + key_at, d_v, n_keys, stride, 1);
    }
}

/* Write z for these examples, or if d_z is given, write d_q, d_k and d_v. */
void attend(const Job *job, int first, int last) {
    for (int example = first; example < last; example++)
        EACH(head, job->n_heads) one_head(job, example, head);
}

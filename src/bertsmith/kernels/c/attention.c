// Attention on packed texts, forward and backward. A task is one head of one text. It takes a tile of queries at a
// time, beside the keys that those can see, so memory is linear in the text's length. The backward pass computes
// the weights again.
#include <math.h>

#include "dropout.h"
#include "multiply.h"

enum { TILE = 64 };

typedef struct {
    const Matrix *query;
    const Matrix *key;
    const Matrix *value;
    const Matrix *offsets;
    Index heads;
    Index window;
    const Matrix *bias;
    Dropout dropout;
    const Matrix *output;  // or in the backward pass, its gradient
    const Matrix *query_gradient;
    const Matrix *key_gradient;
    const Matrix *value_gradient;
    const Matrix *bias_gradient;
} Job;

typedef struct {
    const Job *job;
    Type type;
    Index number;
    Index width;
    float scale;
    Index first_query;
    Index queries;
    Index first_key;
    Index keys;
    Packed packed_keys;
    float *bias;  // by how far the key stands after the query, which may be negative
} Head;

typedef struct {
    Index first_query;  // both count from the start of the text
    Index first_key;
    Matrix weights;  // [queries, keys], with zeros up to a whole block of keys
} Tile;

static Index offset_of(const Job *job, Index kind, Index text) {
    return *(const int64_t *)address(job->offsets, kind, text);
}

static Matrix query_rows(const Head *head, const Matrix *matrix, Index first, Index count) {
    count = MIN(count, head->queries - first);
    return part_of(matrix, head->first_query + first, head->number * head->width, count, head->width);
}

static Matrix key_rows(const Head *head, const Matrix *matrix) {
    return part_of(matrix, head->first_key, head->number * head->width, head->keys, head->width);
}

static Index distance_table_bytes(Index keys) {
    return 4 * (2 * keys + BLOCK);
}

// Zeros, to be indexed by a distance.
static float *distance_table(const Head *head, Scratch *scratch) {
    Index bytes = distance_table_bytes(head->keys);
    return (float *)memset(take(scratch, bytes), 0, bytes) + head->keys;
}

static Index bias_column(const Matrix *bias, Index distance) {
    Index farthest = bias->columns / 2;
    return farthest + MAX(-farthest, MIN(distance, farthest));
}

static Head head_of(const Job *job, Index task, Scratch *scratch) {
    Index text = task / job->heads;
    Head head = {.job = job, .type = job->value->type, .number = task % job->heads};
    head.width = job->value->columns / job->heads;
    head.scale = 1 / __builtin_sqrtf(head.width);
    head.first_query = offset_of(job, 0, text);
    head.queries = offset_of(job, 0, text + 1) - head.first_query;
    head.first_key = offset_of(job, 1, text);
    head.keys = offset_of(job, 1, text + 1) - head.first_key;
    head.packed_keys = pack_into_scratch(key_rows(&head, job->key), RIGHT, head.type, scratch);
    if (job->bias) {
        head.bias = distance_table(&head, scratch);
        // It is added before the scores are scaled.
        for (Index distance = -head.keys; distance < head.keys; distance++)
            head.bias[distance] = fp32_row(job->bias, head.number)[bias_column(job->bias, distance)] / head.scale;
    }
    return head;
}

// The one more vector keeps rows from falling on the same places in the cache.
static Index padded_row(Index columns) {
    return round_up(columns, BLOCK) + STEP;
}

static Index sums_bytes(Index rows, Index columns) {
    return 4 * round_up(rows, BLOCK) * padded_row(columns);
}

static Matrix new_sums(Index rows, Index columns, Scratch *scratch) {
    return matrix_at(take(scratch, sums_bytes(rows, columns)), FP32, rows, columns, padded_row(columns));
}

// Of up to LANES rows, each of whole vectors.
static void softmax(Matrix rows, float scale) {
    Floats partial[LANES];
    for (Index row = 0; row < LANES; row++) {
        Floats largest = all(-INFINITY);
        for (Index key = 0; row < rows.rows && key < rows.columns; key += LANES)
            largest = larger(largest, load(fp32_row(&rows, row) + key));
        partial[row] = largest;
    }
    Floats tops = reduce_each(LARGEST, partial);

    for (Index row = 0; row < rows.rows; row++) {
        float *scores = fp32_row(&rows, row);
        Floats sum = all(0);
        for (Index key = 0; key < rows.columns; key += LANES) {
            Floats exponentials = power_of_2((load(scores + key) - tops[row]) * (scale * LOG2_E));
            store(scores + key, exponentials);
            sum += exponentials;
        }
        partial[row] = sum;
    }
    Floats shares = 1 / reduce_each(SUM, partial);

    for (Index row = 0; row < rows.rows; row++) {
        float *scores = fp32_row(&rows, row);
        for (Index key = 0; key < rows.columns; key += LANES)
            store(scores + key, load(scores + key) * shares[row]);
    }
}

// Hides all of `count` scores that lie outside of `first` to `end`.
static void hide_outside(float *scores, Index count, Index first, Index end) {
    for (Index key = 0; key < first; key += LANES)
        store(scores + key, where(lanes_before(key, first), all(-INFINITY), load(scores + key)));
    for (Index key = end / LANES * LANES; key < count; key += LANES)
        store(scores + key, where(lanes_before(key, end), load(scores + key), all(-INFINITY)));
}

// The weights of a tile of queries, before dropout.
static Tile weigh(const Head *head, Index first_query, Scratch *scratch) {
    const Job *job = head->job;
    Matrix queries = query_rows(head, job->query, first_query, TILE);
    Index reach = job->window < 0 ? MAX(head->keys, head->queries) : job->window;
    Index first_key = MAX(0, first_query - reach) / BLOCK * BLOCK;
    Index keys = MIN(head->keys, first_query + queries.rows + reach) - first_key;
    Tile tile = {first_query, first_key, new_sums(queries.rows, keys, scratch)};

    Packed packed_queries = pack_into_scratch(queries, LEFT, head->type, scratch);
    multiply(packed_queries, packed_from(head->packed_keys, first_key, 0), head->width, tile.weights, false,
             NOTHING_AHEAD);
    Index padded_keys = round_up(keys, LANES);
    for (Index row = 0; row < queries.rows; row++) {
        float *scores = fp32_row(&tile.weights, row);
        Index own_key = first_query + row - first_key;
        for (Index key = 0; head->bias && key < keys; key += LANES)
            store(scores + key, load(scores + key) + load(head->bias + key - own_key));
        hide_outside(scores, padded_keys, own_key - reach, MIN(keys, own_key + reach + 1));
    }
    Matrix padded = tile.weights;
    padded.columns = padded_keys;
    for (Index row = 0; row < queries.rows; row += LANES)
        softmax(part_of(&padded, row, 0, LANES, padded_keys), head->scale);
    return tile;
}

static uint32_t dropout_key(const Head *head, Index query) {
    return key_of_row(head->job->dropout, (head->first_query + query) * head->job->heads + head->number);
}

static void drop_weights(const Head *head, Tile tile) {
    Dropout dropout = head->job->dropout;
    for (Index row = 0; row < tile.weights.rows; row++) {
        float *weights = fp32_row(&tile.weights, row);
        uint32_t row_key = dropout_key(head, tile.first_query + row);
        for (Index key = 0; key < tile.weights.columns; key += LANES)
            store(weights + key, load(weights + key) * dropout_factors(dropout, row_key, tile.first_key + key));
    }
}

static void forward_task(const void *argument, Index task, Scratch scratch) {
    const Job *job = argument;
    Head head = head_of(job, task, &scratch);
    Packed values = pack_into_scratch(transposed(key_rows(&head, job->value)), RIGHT, head.type, &scratch);
    for (Index query = 0; query < head.queries; query += TILE) {
        Scratch rest = scratch;
        Tile tile = weigh(&head, query, &rest);
        if (job->dropout.threshold)
            drop_weights(&head, tile);
        Packed weights = pack_into_scratch(tile.weights, LEFT, head.type, &rest);
        Matrix output = query_rows(&head, job->output, query, TILE);
        multiply_into(weights, packed_from(values, 0, tile.first_key), tile.weights.columns, output, NOTHING_AHEAD);
    }
}

// In place: `gradients` go from those of the dropped weights to those of the unscaled scores, and the tile's
// weights are dropped.
static void softmax_backward(const Head *head, Tile tile, Matrix gradients, float *bias_gradient) {
    Dropout dropout = head->job->dropout;
    float scale = head->scale;
    for (Index row = 0; row < gradients.rows; row++) {
        float *weights = fp32_row(&tile.weights, row);
        float *gradient = fp32_row(&gradients, row);
        uint32_t row_key = dropout_key(head, tile.first_query + row);
        Floats sum = all(0);
        for (Index key = 0; key < gradients.columns; key += LANES) {
            Floats dropped = load(weights + key);
            if (dropout.threshold)
                dropped *= dropout_factors(dropout, row_key, tile.first_key + key);
            Floats weighted = dropped * load(gradient + key);
            // A dropped weight is marked by its sign, which saves hashing again.
            store(weights + key, where(dropped > 0, load(weights + key), -load(weights + key)));
            store(gradient + key, weighted);
            sum += weighted;
        }

        float mean = sum_of_lanes(sum);
        float *by_distance = bias_gradient ? bias_gradient + tile.first_key - (tile.first_query + row) : NULL;
        for (Index key = 0; key < gradients.columns; key += LANES) {
            Floats marked = load(weights + key);
            Floats of_score = load(gradient + key) - larger(marked, -marked) * mean;
            if (by_distance)
                store(by_distance + key, load(by_distance + key) + of_score);
            store(gradient + key, of_score * scale);
            store(weights + key, larger(all(0), marked) * dropout.scale);
        }
    }
}

// sums [keys, width] += by_key.T @ rows, for the keys of one tile.
static void add_to_keys(const Head *head, Tile tile, Matrix by_key, Matrix rows, Matrix sums, Scratch scratch) {
    Packed left = pack_into_scratch(transposed(by_key), LEFT, head->type, &scratch);
    Packed right = pack_into_scratch(transposed(rows), RIGHT, head->type, &scratch);
    multiply(left, right, rows.rows, part_of(&sums, tile.first_key, 0, by_key.columns, head->width), true,
             NOTHING_AHEAD);
}

static Matrix zero_sums(const Head *head, Scratch *scratch) {
    Matrix sums = new_sums(head->keys, head->width, scratch);
    memset(sums.data, 0, sums_bytes(head->keys, head->width));
    return sums;
}

static void backward_task(const void *argument, Index task, Scratch scratch) {
    const Job *job = argument;
    Head head = head_of(job, task, &scratch);
    Packed values = pack_into_scratch(key_rows(&head, job->value), RIGHT, head.type, &scratch);
    Packed keys_transposed = pack_into_scratch(transposed(key_rows(&head, job->key)), RIGHT, head.type, &scratch);
    Matrix key_sums = zero_sums(&head, &scratch);
    Matrix value_sums = zero_sums(&head, &scratch);
    float *bias_gradient = job->bias ? distance_table(&head, &scratch) : NULL;

    for (Index query = 0; query < head.queries; query += TILE) {
        Scratch rest = scratch;
        Tile tile = weigh(&head, query, &rest);
        Matrix output_gradient = query_rows(&head, job->output, query, TILE);
        Matrix gradients = new_sums(tile.weights.rows, tile.weights.columns, &rest);
        Packed packed_gradient = pack_into_scratch(output_gradient, LEFT, head.type, &rest);
        multiply(packed_gradient, packed_from(values, tile.first_key, 0), head.width, gradients, false,
                 NOTHING_AHEAD);
        softmax_backward(&head, tile, gradients, bias_gradient);

        add_to_keys(&head, tile, tile.weights, output_gradient, value_sums, rest);
        add_to_keys(&head, tile, gradients, query_rows(&head, job->query, query, TILE), key_sums, rest);
        Packed of_scores = pack_into_scratch(gradients, LEFT, head.type, &rest);
        Matrix query_gradient = query_rows(&head, job->query_gradient, query, TILE);
        multiply_into(of_scores, packed_from(keys_transposed, 0, tile.first_key), gradients.columns, query_gradient,
                      NOTHING_AHEAD);
    }

    copy_values(key_sums, key_rows(&head, job->key_gradient));
    copy_values(value_sums, key_rows(&head, job->value_gradient));
    if (job->bias) {
        float *result = memset(fp32_row(job->bias_gradient, task), 0, 4 * job->bias->columns);
        for (Index distance = -head.keys; distance < head.keys; distance++)
            result[bias_column(job->bias, distance)] += bias_gradient[distance];
    }
}

// Enough for either pass. Any packed operand is smaller than fp32 sums of its shape.
static Index scratch_bytes(Index keys, Index width) {
    Index for_head = 5 * sums_bytes(round_up(keys, BLOCK), width) + 2 * room_for(distance_table_bytes(keys));
    return for_head + 3 * sums_bytes(TILE, keys) + 3 * sums_bytes(TILE, width);
}

static Status run(Index threads, const Job *job, Task *task) {
    Index queries = job->query->rows;
    Index keys = job->key->rows;
    Index columns = job->value->columns;
    Index texts = job->offsets->columns - 1;
    REQUIRE(job->heads > 0 && columns > 0 && columns % job->heads == 0);
    REQUIRE(is_floats(job->query, queries, columns) && is_floats(job->output, queries, columns));
    REQUIRE(is_floats(job->key, keys, columns) && is_floats(job->value, keys, columns));
    REQUIRE(is_floats(job->query_gradient, queries, columns));
    REQUIRE(is_floats(job->key_gradient, keys, columns) && is_floats(job->value_gradient, keys, columns));
    REQUIRE(!job->bias || (is_fp32(job->bias, job->heads, job->bias->columns) && job->bias->columns % 2));
    REQUIRE(!job->bias || is_fp32(job->bias_gradient, texts * job->heads, job->bias->columns));
    REQUIRE(job->offsets->type == INT64 && job->offsets->rows == 2 && texts >= 0);
    REQUIRE(offset_of(job, 0, 0) == 0 && offset_of(job, 0, texts) == queries);
    REQUIRE(offset_of(job, 1, 0) == 0 && offset_of(job, 1, texts) == keys);

    Index longest = 0;
    Index scores = 0;
    for (Index text = 0; text < texts; text++) {
        Index text_queries = offset_of(job, 0, text + 1) - offset_of(job, 0, text);
        Index text_keys = offset_of(job, 1, text + 1) - offset_of(job, 1, text);
        bool goes_by_position = job->bias || job->window >= 0;
        REQUIRE(text_queries >= 0 && text_keys >= (text_queries > 0));
        REQUIRE(!goes_by_position || text_queries == text_keys);
        longest = MAX(longest, text_keys);
        scores += text_queries * round_up(text_keys, BLOCK);
    }
    threads = threads_for(threads, scores * columns / 4);
    return run_tasks(threads, texts * job->heads, task, job, scratch_bytes(longest, columns / job->heads));
}

Status attention(Index threads, const Matrix *query, const Matrix *key, const Matrix *value, const Matrix *offsets,
                 Index heads, Index window, const Matrix *bias, double dropout_rate, int64_t seed,
                 const Matrix *output) {
    REQUIRE(dropout_rate >= 0 && dropout_rate < 1);
    Dropout dropout = dropout_of(dropout_rate, seed);
    Job job = {query, key, value, offsets, heads, window, bias, dropout, output, NULL, NULL, NULL, NULL};
    return run(threads, &job, forward_task);
}

Status attention_backward(Index threads, const Matrix *query, const Matrix *key, const Matrix *value,
                          const Matrix *offsets, Index heads, Index window, const Matrix *bias, double dropout_rate,
                          int64_t seed, const Matrix *gradient, const Matrix *query_gradient,
                          const Matrix *key_gradient, const Matrix *value_gradient, const Matrix *bias_gradient) {
    REQUIRE(dropout_rate >= 0 && dropout_rate < 1 && !bias == !bias_gradient);
    Job job = {
        .query = query,
        .key = key,
        .value = value,
        .offsets = offsets,
        .heads = heads,
        .window = window,
        .bias = bias,
        .dropout = dropout_of(dropout_rate, seed),
        .output = gradient,
        .query_gradient = query_gradient,
        .key_gradient = key_gradient,
        .value_gradient = value_gradient,
        .bias_gradient = bias_gradient,
    };
    return run(threads, &job, backward_task);
}

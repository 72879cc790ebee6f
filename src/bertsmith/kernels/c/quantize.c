// From floats to int8 or int16, with a scale for each line. One pass over the source finds the scales, and a second
// writes the codes. A vector holds successive values of one line or, from a source that is transposed in memory,
// one value of successive lines. The codes are written in that same direction, and transposed afterwards if need
// be.
#include "multiply.h"

// A sum of products is at most the product of its two vectors' lengths. These limits on the lengths leave room for
// rounding. In int16 they keep a whole line's sum within int32.
#define LONGEST_INT16_LEFT 64000
#define LONGEST_INT16_RIGHT 32000
// With narrow sums, they keep the sum of half a step within int16. Two products are summed first, which a right
// operand with a larger pair would overflow.
#define LONGEST_HALF_STEP 178
#define LARGEST_PAIR 127
// For values whose squares vanish.
#define SMALLEST_SCALE 1e-20f

// Its first three fields are constants wherever a function that takes it is inlined.
typedef struct {
    Type from;
    Type to;
    bool is_transposed;
    Matrix source;
    Smoothing smoothing;
} Reader;

INLINE Floats read_value_of_lines(Reader reader, Index line, Index depth, bool is_inside) {
    if (!is_inside && depth >= reader.source.columns)
        return all(0);
    const char *start = reader.source.data + (depth * reader.source.column_stride + line) * bytes_of(reader.from);
    Floats values = load_values(start, reader.from, 0, is_inside ? LANES : reader.source.rows - line);
    return reader.smoothing.gains ? values * reader.smoothing.gains[depth] : values;
}

INLINE Floats read_values_of_line(Reader reader, Index line, Index depth, bool is_inside) {
    Index count = is_inside ? LANES : reader.source.columns - depth;
    const char *start = reader.source.data + (line * reader.source.row_stride + depth) * bytes_of(reader.from);
    Floats values = load_values(start, reader.from, 0, count);
    if (reader.smoothing.gains)
        values *= load_values((const char *)(reader.smoothing.gains + depth), FP32, 0, count);
    if (reader.smoothing.shifts)
        values += load_values((const char *)(reader.smoothing.shifts + depth), FP32, 0, count);
    return values;
}

// `is_inside` is a constant, which promises that no edge of the source is near.
INLINE Floats read_vector(Reader reader, Index line, Index depth, bool is_inside) {
    return reader.is_transposed ? read_value_of_lines(reader, line, depth, is_inside)
                                : read_values_of_line(reader, line, depth, is_inside);
}

// What a line's scale depends on. The range takes in zero, which padding and most gradients must keep.
typedef struct {
    Floats lowest;
    Floats highest;
    Floats squares;
    Floats half_step_squares;  // the largest
    Floats pair;  // the largest
} Extent;

INLINE void measure_step(Reader reader, Index line, Index start, bool is_inside, Extent *extent) {
    for (Index half = 0; half < values_in_word(reader.to) / 2; half++) {
        Floats squares = all(0);
        for (int word = 0; word < STEP; word += reader.is_transposed ? 1 : LANES) {
            Floats first = read_vector(reader, line, start + 2 * half * STEP + word, is_inside);
            Floats second = read_vector(reader, line, start + (2 * half + 1) * STEP + word, is_inside);
            extent->lowest = smaller(extent->lowest, smaller(first, second));
            extent->highest = larger(extent->highest, larger(first, second));
            squares += first * first + second * second;
            if (has_narrow_sums(reader.to))
                extent->pair = larger(extent->pair, magnitude(first + second));
        }
        extent->squares += squares;
        if (has_narrow_sums(reader.to)) {
            Floats total = reader.is_transposed ? squares : reduce(SUM, squares);
            extent->half_step_squares = larger(extent->half_step_squares, total);
        }
    }
}

// Of LANES lines of a source that is not transposed, with a line in each lane.
INLINE Extent measure_lines(Reader reader, Index first) {
    Index step_depth = STEP * values_in_word(reader.to);
    Index whole = reader.source.columns / step_depth * step_depth;
    Floats below[LANES], above[LANES], squares[LANES], half_step_squares[LANES], pairs[LANES];
    for (Index lane = 0; lane < LANES; lane++) {
        Extent extent = {0};
        if (first + lane < reader.source.rows) {
            for (Index start = 0; start < whole; start += step_depth)
                measure_step(reader, first + lane, start, true, &extent);
            if (whole < reader.source.columns)
                measure_step(reader, first + lane, whole, false, &extent);
        }
        below[lane] = -extent.lowest;
        above[lane] = extent.highest;
        squares[lane] = extent.squares;
        half_step_squares[lane] = extent.half_step_squares;
        pairs[lane] = extent.pair;
    }
    return (Extent){-reduce_each(LARGEST, below), reduce_each(LARGEST, above), reduce_each(SUM, squares),
                    reduce_each(LARGEST, half_step_squares), reduce_each(LARGEST, pairs)};
}

// A value's code is value * gain + zero, rounded. Here every code is unsigned, and the middle one is 128 or 32,768.
typedef struct {
    Floats scale;
    Floats gain;
    Floats zero;
} Coding;

INLINE Coding choose_coding(Extent extent, Type type, Side side) {
    bool is_lopsided = type == INT8 && side == LEFT && !has_narrow_sums(type);
    Floats largest = larger(extent.highest, -extent.lowest);
    Floats scale;
    if (type == INT16) {
        float longest = side == LEFT ? LONGEST_INT16_LEFT : LONGEST_INT16_RIGHT;
        scale = larger(largest * (1.f / INT16_MAX), square_root(extent.squares) * (1 / longest));
    } else if (is_lopsided) {
        scale = (extent.highest - extent.lowest) * (1.f / 254);  // one code is spare, because the zero is rounded
    } else {
        scale = largest * (1.f / INT8_MAX);
    }
    if (has_narrow_sums(type))
        scale = larger(scale, square_root(extent.half_step_squares) * (1.f / LONGEST_HALF_STEP));
    if (has_narrow_sums(type) && side == RIGHT)
        scale = larger(scale, extent.pair * (1.f / LARGEST_PAIR));
    // The last term is a NaN if any value is not finite.
    scale = larger(scale, all(SMALLEST_SCALE)) + extent.squares * 0;
    Floats gain = 1 / scale;
    Floats zero = is_lopsided ? (0.5f - extent.lowest * gain + ROUNDER) - ROUNDER : all(type == INT8 ? 128 : 32768);
    return (Coding){scale, gain, zero};
}

INLINE bool is_unsigned(Type type, Side side) {
    return type == INT8 && side == LEFT && !HAS_SIGNED_BYTES;
}

INLINE void write_scaling(Coding coding, Side side, Packed packed, Index line) {
    Floats zero = is_unsigned(packed.type, side) ? coding.zero : coding.zero - 128;
    bool needs_zero = packed.type == INT8 && side == LEFT && !has_narrow_sums(INT8);  // narrow sums take it off
    Scaling *scaling = packed_from(packed, line, 0).scaling;
    store(scaling->scales + line % BLOCK, coding.scale);
    store(scaling->offsets + line % BLOCK, needs_zero ? zero : all(0));
}

// Writes a step of one line, or of LANES lines if the source is transposed. `corner` is its first word.
INLINE void write_step(Reader reader, Index line, Index start, bool is_inside, Coding coding, Side side,
                       uint32_t *corner) {
    int parts = values_in_word(reader.to);
    uint32_t to_signed = is_unsigned(reader.to, side) ? 0 : reader.to == INT8 ? 0x80808080 : 0x80008000;
    Floats offset = coding.zero + ROUNDER;
    for (int word = 0; word < STEP; word += reader.is_transposed ? 1 : LANES) {
        Words codes = {0};
        Words rounders = {0};
        UNROLL
        for (int part = 0; part < parts; part++) {
            Floats values = read_vector(reader, line, start + part * STEP + word, is_inside);
            codes += (Words)(values * coding.gain + offset) << 32 / parts * part;
            rounders += (Words)all(ROUNDER) << 32 / parts * part;
        }
        store(corner + word * (reader.is_transposed ? BLOCK : 1), (Floats)((codes - rounders) ^ to_signed));
    }
}

INLINE void quantize_lines(Reader reader, Index first, Side side, Packed packed) {
    Index step_depth = STEP * values_in_word(reader.to);
    Index whole = reader.source.columns / step_depth * step_depth;
    Coding codings = choose_coding(measure_lines(reader, first), reader.to, side);
    write_scaling(codings, side, packed, first);
    for (Index line = first; line < MIN(reader.source.rows, first + LANES); line++) {
        Coding coding = {.gain = all(codings.gain[line - first]), .zero = all(codings.zero[line - first])};
        uint32_t *corner = packed_from(packed, line, 0).data + line % BLOCK * STEP;
        for (Index start = 0; start < whole; start += step_depth, corner += STEP * BLOCK)
            write_step(reader, line, start, true, coding, side, corner);
        if (whole < reader.source.columns)
            write_step(reader, line, whole, false, coding, side, corner);
    }
}

// So many lines of a transposed source are read side by side.
enum { STRIP = 256 };

INLINE void quantize_strip(Reader reader, Index first, Side side, Packed packed) {
    Index step_depth = STEP * values_in_word(reader.to);
    Index vectors = divide_up(MIN(STRIP, reader.source.rows - first), LANES);
    Extent extents[STRIP / LANES];
    memset(extents, 0, vectors * sizeof(Extent));
    for (Index start = 0; start < reader.source.columns; start += step_depth) {
        for (Index vector = 0, line = first; vector < vectors; vector++, line += LANES) {
            Extent extent = extents[vector];
            if (line + LANES <= reader.source.rows && start + step_depth <= reader.source.columns)
                measure_step(reader, line, start, true, &extent);
            else
                measure_step(reader, line, start, false, &extent);
            extents[vector] = extent;
        }
    }

    Coding codings[STRIP / LANES];
    for (Index vector = 0, line = first; vector < vectors; vector++, line += LANES) {
        codings[vector] = choose_coding(extents[vector], reader.to, side);
        write_scaling(codings[vector], side, packed, line);
    }
    for (Index start = 0; start < reader.source.columns; start += step_depth) {
        for (Index vector = 0, line = first; vector < vectors; vector++, line += LANES) {
            uint32_t *corner = packed_from(packed, line, start).data + line % BLOCK;
            if (line + LANES <= reader.source.rows && start + step_depth <= reader.source.columns)
                write_step(reader, line, start, true, codings[vector], side, corner);
            else
                write_step(reader, line, start, false, codings[vector], side, corner);
        }
    }
}

// In place, from the layout of the other side to that of `side`.
static void transpose_steps(uint32_t *block, Index words, Side side) {
    Index rows = side == RIGHT ? BLOCK : STEP;
    Index columns = side == RIGHT ? STEP : BLOCK;
    for (uint32_t *step = block; step < block + words * BLOCK; step += STEP * BLOCK) {
        _Alignas(CACHE_LINE) uint32_t copy[STEP * BLOCK];
        for (Index word = 0; word < STEP * BLOCK; word += LANES)
            store(copy + word, load(step + word));
        for (Index row = 0; row < rows; row += LANES) {
            for (Index column = 0; column < columns; column += LANES) {
                Words square[LANES];
                UNROLL
                for (int vector = 0; vector < LANES; vector++)
                    square[vector] = (Words)load(copy + (row + vector) * columns + column);
                transpose(square);
                UNROLL
                for (int vector = 0; vector < LANES; vector++)
                    store(step + (column + vector) * rows + row, (Floats)square[vector]);
            }
        }
    }
}

static void sum_codes(Packed block, Index words) {
    for (Index line = 0; line < BLOCK; line += LANES) {
        Ints total = {0};
        for (Index first = 0; first < words; first += STEP) {
            Ints sums = {0};
            UNROLL
            for (int word = 0; word < STEP; word++)
                sums = add_int8_products(sums, 0x01010101 + (Words){0},
                                         (Words)load(block.data + (first + word) * BLOCK + line));
            total += widen_int8_sums(sums);
        }
        store(block.scaling->offsets + line, __builtin_convertvector(total, Floats));
    }
}

INLINE void quantize_as(Reader reader, Side side, Packed packed) {
    packed.type = reader.to;
    Index lines = reader.source.rows;
    Index words = words_for(reader.to, reader.source.columns);
    if (side == RIGHT && lines % BLOCK)  // a multiplication reads the whole block
        memset(packed_from(packed, lines, 0).scaling, 0, 4 * packed.block_stride);
    Index together = reader.is_transposed ? STRIP : BLOCK;
    for (Index first = 0; first < lines; first += together) {
        Index end = MIN(lines, first + together);
        if (reader.is_transposed)
            quantize_strip(reader, first, side, packed);
        for (Index line = first; !reader.is_transposed && line < end; line += LANES)
            quantize_lines(reader, line, side, packed);
        for (Index line = first; line < end; line += BLOCK) {
            Packed block = packed_from(packed, line, 0);
            if (reader.is_transposed == (side == LEFT))
                transpose_steps(block.data, words, side);
            if (reader.to == INT8 && side == RIGHT && !has_narrow_sums(INT8))
                sum_codes(block, words);
        }
    }
}

INLINE void quantize_from(Type from, Matrix source, Smoothing smoothing, Side side, Packed packed) {
    bool is_plain = has_plain_rows(&source);
    if (packed.type == INT8 && is_plain)
        quantize_as((Reader){from, INT8, false, source, smoothing}, side, packed);
    else if (packed.type == INT8)
        quantize_as((Reader){from, INT8, true, source, smoothing}, side, packed);
    else if (is_plain)
        quantize_as((Reader){from, INT16, false, source, smoothing}, side, packed);
    else
        quantize_as((Reader){from, INT16, true, source, smoothing}, side, packed);
}

void quantize(Matrix source, Smoothing smoothing, Side side, Packed packed) {
    if (source.type == BF16)
        quantize_from(BF16, source, smoothing, side, packed);
    else
        quantize_from(FP32, source, smoothing, side, packed);
}

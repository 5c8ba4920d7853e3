"""The fixed functions that exported C calls. $real is the type of the weights."""

# An unused function causes a warning, so only those that are called are emitted. Callees come first.
RUNTIME_FUNCTIONS = {
    "is_missing": """\
/* Tests the bits, because -ffast-math removes isnan. A float has 32 bits even where a double lacks 64. */
static int is_missing(double value)
{
    const float narrowed = (float)value;
    uint32_t bits;
    memcpy(&bits, &narrowed, sizeof bits);
    return (bits & 0x7FFFFFFF) > 0x7F800000;
}
""",
    "read_field": """\
static double read_field(const void *row, size_t offset)
{
    double value;
    memcpy(&value, (const char *)row + offset, sizeof value);
    return value;
}
""",
    "look_up_number": """\
struct number_level { double key; float code; };

static float look_up_number(double value, const struct number_level *levels, long level_count)
{
    for (long low = 0, high = level_count; low < high && !is_missing(value);) {
        const long middle = (low + high) / 2;
        if (value < levels[middle].key) high = middle;
        else if (value > levels[middle].key) low = middle + 1;
        else return levels[middle].code;
    }
    return 0;
}
""",
    "look_up_text": """\
struct text_level { const char *key; float code; };

/* As strcmp, with `text` trimmed and each run of white space in it replaced by one space. */
static int compare_text(const char *text, const char *key)
{
    static const char whitespace[] = " \\t\\n\\v\\f\\r";
    for (text += strspn(text, whitespace);; key++) {
        const size_t space_count = (unsigned char)*text > ' ' ? 0 : strspn(text, whitespace);
        const int byte = space_count && text[space_count] ? ' ' : (unsigned char)text[space_count];
        if (!byte || byte != (unsigned char)*key) return byte - (unsigned char)*key;
        text += space_count ? space_count : 1;
    }
}

static float look_up_text(const char *text, const struct text_level *levels, long level_count)
{
    for (long low = 0, high = level_count; low < high;) {
        const long middle = (low + high) / 2;
        const int order = compare_text(text ? text : "", levels[middle].key);
        if (order < 0) high = middle;
        else if (order > 0) low = middle + 1;
        else return levels[middle].code;
    }
    return 0;
}
""",
    # The weights are read once, sequentially. Compilers vectorize a loop more readily if it has no remainder.
    "gemv": """\
static void gemv($real *FLASHMLP_RESTRICT out, const $real *FLASHMLP_RESTRICT x,
                 const $real *FLASHMLP_RESTRICT w, long k_size, long width)
{
    const long vector_width = width & ~15L, unrolled_k_size = k_size & ~3L;
    for (long j = 0; j < width; j++) out[j] = 0;
    for (long i = 0; i < unrolled_k_size; i += 4, w += 4 * width) {
        const $real a = x[i], b = x[i + 1], c = x[i + 2], d = x[i + 3];
        for (long j = 0; j < vector_width; j++)
            out[j] += (a * w[j] + b * w[width + j]) + (c * w[2 * width + j] + d * w[3 * width + j]);
        for (long j = vector_width; j < width; j++)
            out[j] += (a * w[j] + b * w[width + j]) + (c * w[2 * width + j] + d * w[3 * width + j]);
    }
    for (long i = unrolled_k_size; i < k_size; i++, w += width)
        for (long j = 0; j < width; j++) out[j] += x[i] * w[j];
}
""",
}

#include "tests/support/harness.h"

#include "engine/plan/probe.h"

enum { MAX_CASES = 1024 };

voltaic_error error;
const char *case_route;

static struct instance {
    char name[128];
    const char *device, *route;
    bool takes_too_long;
    void (*run)(const char *device);
} instances[MAX_CASES];
static size_t n_instances;

static struct block {
    struct block *next;
    max_align_t bytes[];
} * blocks;

void add_case(const char *name, int places, void (*run)(const char *device))
{
    static const struct {
        const char *prefix, *device, *route;
        int place, unless;
    } kinds[] = {{"host", "CPU", "dp4a", ON_HOST, 0},
                 {"cpu", "CPU", "dp4a", ON_CPU, 0},
                 {"cuda", "CUDA0", "dp4a", ON_CARD, 0},
                 {"cuda/tensor", "CUDA0", "tensor", ON_CARD, OWN_ROUTE}};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (!(places & kinds[i].place) || places & kinds[i].unless)
            continue;
        if (n_instances == MAX_CASES)
            abort();
        struct instance *instance = &instances[n_instances++];
        snprintf(instance->name, sizeof instance->name, "%s/%s", kinds[i].prefix, name);
        instance->device = kinds[i].device;
        instance->route = kinds[i].route;
        instance->takes_too_long = (SANITIZED && places & LENGTHY) || (THREADS_SANITIZED && places & HEAVY);
        instance->run = run;
    }
}

bool is_card(const char *device)
{
    return strncmp(device, "CUDA", strlen("CUDA")) == 0;
}

bool has_card(void)
{
    int32_t n_cards = 0;
    return !voltaic_card_count(&n_cards, NULL) && n_cards > 0;
}

bool has_blas(void)
{
    static struct probe probe;
    struct device *card;
    struct error err;
    if (!probe.has_blas && !probe.no_blas.status && !cuda_open(&card, 0, &err)) {
        enum status status = probe_blas(card, &probe, &err);
        card->api->close(card);
        assert_int_equal(status, STATUS_OK);
    }
    return probe.has_blas;
}

void expect_status(voltaic_status got, voltaic_status want, const char *phrase, const char *file, int line)
{
    if (got == want && (!got || (error.status == got && strstr(error.message, phrase))))
        return;
    print_error("expected status %d \"%s\", got %d \"%s\"\n", want, phrase, got, got ? error.message : "");
    _fail(file, line);
}

void expect_phrase(const char *text, const char *phrase)
{
    if (!strstr(text, phrase))
        fail_msg("\"%s\" lacks \"%s\"", text, phrase);
}

void *temporary(size_t n_bytes)
{
    struct block *block = calloc(1, sizeof *block + n_bytes);
    if (!block)
        abort();
    block->next = blocks;
    blocks = block;
    return block->bytes;
}

const char *text_of(const char *format, ...)
{
    enum { MOST_BYTES = 4096 };
    char *text = temporary(MOST_BYTES);
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, MOST_BYTES, format, arguments);
    va_end(arguments);
    assert_in_range(length, 0, MOST_BYTES - 1);
    return text;
}

const char *fixture_path(const char *name, const char *suffix)
{
    const char *folder = getenv("VOLTAIC_FIXTURES");
    return text_of("%s/%s%s", folder ? folder : "tests/fixtures", name, suffix);
}

const char *outside_path(const char *name, const char *suffix)
{
    const char *folder = getenv("VOLTAIC_TEST_DATA");
    if (!folder || !*folder)
        skip();
    return text_of("%s/%s%s", folder ? folder : "", name, suffix);
}

char *read_file(const char *path)
{
    enum { MOST_BYTES = 1 << 20 };
    char *text = temporary(MOST_BYTES);
    FILE *file = fopen(path, "rb");
    size_t length = file ? fread(text, 1, MOST_BYTES, file) : 0;
    if (!file || fclose(file) || length == MOST_BYTES)
        fail_msg("cannot read %s", path);
    return text;
}

double *read_numbers(const char *path, size_t n_numbers)
{
    double *numbers = temporary(n_numbers * sizeof *numbers);
    char *text = read_file(path), *end = text;
    for (size_t i = 0; i < n_numbers; i++, text = end) {
        numbers[i] = strtod(text, &end);
        assert_ptr_not_equal(end, text);
    }
    assert_int_equal(strspn(end, " \n"), strlen(end));
    return numbers;
}

static void run_instance(void **state)
{
    const struct instance *instance = *state;
    if ((is_card(instance->device) && !has_card()) || instance->takes_too_long)
        skip();
    if (strcmp(instance->route, "tensor") == 0 && !has_blas())
        skip();
    case_route = instance->route;
    instance->run(instance->device);
}

static int free_temporaries(void **state)
{
    (void)state;
    while (blocks) {
        struct block *block = blocks;
        blocks = block->next;
        free(block);
    }
    return 0;
}

int main(int argc, char **argv)
{
    static struct CMUnitTest tests[MAX_CASES];
    for (size_t i = 0; i < n_instances; i++)
        tests[i] =
            (struct CMUnitTest){instances[i].name, run_instance, NULL, free_temporaries, &instances[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests("engine", tests, n_instances, NULL, NULL) != 0;
}

#include "cli/common/files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool is_open_as(const struct stat *file, int fd)
{
    struct stat other;
    return !fstat(fd, &other) && is_same_file(file, &other);
}

static bool is_named(const struct stat *file, const char *path)
{
    struct stat other;
    return path && !stat(path, &other) && is_same_file(file, &other);
}

static bool is_named_or_stream(const struct stat *file, const char *path, int fd)
{
    return path && !strcmp(path, "-") ? is_open_as(file, fd) : is_named(file, path);
}

/* By its contents, since -m names only one part of a split model. */
static bool holds_model(const char *path)
{
    char magic[4];
    int fd = open(path, O_RDONLY);
    if (fd < 0)
        return false;
    bool matches = read(fd, magic, sizeof magic) == sizeof magic && !memcmp(magic, "GGUF", sizeof magic);
    close(fd);
    return matches;
}

const char *other_use_of(const char *path, enum file_role role, const struct settings *settings)
{
    struct stat file;
    if (stat(path, &file) || !S_ISREG(file.st_mode))
        return NULL;
    if (holds_model(path))
        return "the model";
    if (is_named_or_stream(&file, settings->batch.input_path, STDIN_FILENO))
        return "the input";
    if (settings->prompt_path ? is_named(&file, settings->prompt_path) : is_open_as(&file, STDIN_FILENO))
        return "the prompt file";
    if (is_named(&file, settings->chat.messages_path) || is_named(&file, settings->chat.system_path))
        return "the messages";
    if (is_named(&file, settings->chat_template.path))
        return "the chat template";
    if (role != FILE_OUTPUT && is_named_or_stream(&file, settings->batch.output_path, STDOUT_FILENO))
        return "the output";
    if (role != FILE_PROMPT_CACHE && is_named(&file, settings->prompt_cache_path))
        return "the prompt cache";
    if (role != FILE_REPORT && is_named(&file, settings->report_path))
        return "the report";
    return NULL;
}

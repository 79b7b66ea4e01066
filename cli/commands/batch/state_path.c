#include "cli/commands/batch/state_path.h"
#include "cli/common/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum outcome check_state_folder(const struct settings *settings)
{
    const char *folder = settings->batch.state_folder;
    if (!folder)
        return SUCCEEDED;
    int fd = open(folder, O_PATH | O_DIRECTORY);
    if (fd < 0)
        return complain(FAILED, "cannot use --state-dir %s: %s", folder, strerror(errno));
    close(fd);
    return SUCCEEDED;
}

static bool join(char joined[PATH_MAX], const char *folder, const char *name)
{
    errno = ENAMETOOLONG;
    return snprintf(joined, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

/* As realpath, for an absolute path whose last part need not exist. A link that leads nowhere fails. */
static bool resolve(char place[PATH_MAX], char *path)
{
    if (!lstat(path, &(struct stat){0}))
        return realpath(path, place);
    if (errno != ENOENT)
        return false;
    char *slash = strrchr(path, '/'), folder[PATH_MAX];
    *slash = '\0';
    return realpath(*path ? path : "/", folder) && join(place, folder, slash + 1);
}

static bool is_below(const char *place, const char *folder)
{
    size_t length = strlen(folder);
    return !strcmp(folder, "/") || (!strncmp(place, folder, length) && place[length] == '/');
}

voltaic_status place_state(const void *user, const char *path, char place[PATH_MAX], struct api_error *error)
{
    const struct settings *settings = user;
    const char *given = settings->batch.state_folder;
    char folder[PATH_MAX], whole[PATH_MAX];
    if (!realpath(given ? given : ".", folder) || !join(whole, *path == '/' ? "" : folder, path) ||
        !resolve(place, whole)) {
        api_refuse(error, "internal_error", "save_state", "cannot save a state at %.1000s: %s", path,
                   strerror(errno));
        return error->status = VOLTAIC_ERROR_IO;
    }
    if (!is_below(place, folder))
        return api_refuse(error, "invalid_value", "save_state",
                          "save_state %.1000s is not below %s; give a --state-dir that holds it", path,
                          given ? given : "the working folder");
    const char *use = other_use_of(place, FILE_NONE, settings);
    if (use)
        return api_refuse(error, "invalid_value", "save_state", "save_state would overwrite %s %s", use,
                          path);
    return VOLTAIC_OK;
}

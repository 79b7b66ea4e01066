#include "tests/cli/terminal.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

struct terminal open_terminal(void)
{
    struct terminal terminal = {.screen = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC)};
    if (terminal.screen < 0 || grantpt(terminal.screen) || unlockpt(terminal.screen))
        skip();
    terminal.path = ptsname(terminal.screen);
    terminal.line = open(terminal.path, O_RDWR | O_NOCTTY | O_CLOEXEC);
    struct termios mode;
    assert_int_equal(tcgetattr(terminal.line, &mode), 0);
    cfmakeraw(&mode);
    assert_int_equal(tcsetattr(terminal.line, TCSANOW, &mode), 0);
    return terminal;
}

const char *close_terminal(struct terminal terminal)
{
    char shown[4096];
    size_t n_shown = 0;
    close(terminal.line);
    for (ssize_t n_read; (n_read = read(terminal.screen, shown + n_shown, sizeof shown - n_shown)) > 0;)
        n_shown += (size_t)n_read;
    close(terminal.screen);
    write_bytes("shown", shown, n_shown);
    return read_text("shown");
}

struct result interrupt(pid_t process)
{
    assert_int_equal(kill(process, SIGINT), 0);
    return finish(process);
}

#include "cli/commands/chat/editor.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

/* Replies alone go to a pipe or a file. */
static FILE *screen(void)
{
    return isatty(STDOUT_FILENO) ? stdout : stderr;
}

static const char *prompt_of(EditLine *line)
{
    struct editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->message ? ". " : "> ";
}

enum outcome editor_open(struct editor *editor)
{
    /* Text is UTF-8 whatever the user's locale, under which libedit might drop all but ASCII. */
    setlocale(LC_CTYPE, "C.UTF-8");
    *editor = (struct editor){.line = el_init("voltaic", stdin, screen(), stderr), .history = history_init()};
    if (!editor->line || !editor->history)
        return out_of_memory();
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, prompt_of);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_SIGNAL, 1); /* to restore the terminal's modes, and follow its size */
    el_source(editor->line, NULL);
    return SUCCEEDED;
}

void editor_close(struct editor *editor)
{
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    free(editor->message);
}

static void drop_message(struct editor *editor)
{
    free(editor->message);
    editor->message = NULL;
    editor->length = 0;
}

static enum outcome end_of_input(struct editor *editor, bool has_failed)
{
    int code = errno;
    drop_message(editor);
    fputc('\n', screen());
    if (was_interrupted())
        return INTERRUPTED;
    return has_failed ? complain(FAILED, "cannot read the terminal: %s", strerror(code)) : SUCCEEDED;
}

enum outcome editor_read(struct editor *editor)
{
    drop_message(editor);
    for (bool goes_on = true; goes_on;) {
        /* Otherwise the prompt shows first, and the terminal swallows a Ctrl-D that follows at once. */
        el_set(editor->line, EL_PREP_TERM, 1);
        int count;
        const char *line = el_gets(editor->line, &count);
        if (!line)
            return end_of_input(editor, count < 0);
        size_t length = strcspn(line, "\n");
        char *grown = realloc(editor->message, editor->length + length + 1);
        if (!grown)
            return out_of_memory();
        editor->message = grown;
        char *added = memcpy(grown + editor->length, line, length);
        added[length] = '\0';
        editor->length += length;
        if (length)
            history(editor->history, &(HistEvent){0}, H_ENTER, added);
        goes_on = length && added[length - 1] == '\\';
        if (goes_on)
            added[length - 1] = '\n';
    }
    return SUCCEEDED;
}

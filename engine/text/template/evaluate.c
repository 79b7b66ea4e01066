/* Walks a template's tree. The functions kept out of line have large frames, which would otherwise be paid
 * for at every level of the recursion. */
#include "engine/text/template/syntax.h"

#define OUT_OF_LINE __attribute__((noinline))

/* Each iteration, macro call and captured block has one, so a `set` there ends with it. */
struct scope {
    struct dict names;
    struct scope *outer;
};

struct loop {
    const struct node *statement;
    struct scope *outer;
    struct list items, waiting; /* those that passed the loop's condition, and those not yet tried */
    int64_t index;
};

enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };

static struct value evaluate(struct render *r, struct scope *scope, const struct node *node);
static enum flow run(struct render *r, struct scope *scope, const struct node *body, struct string *output);

static struct scope *open_scope(struct render *r, struct scope *outer)
{
    struct scope *scope = render_allocate(r, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static struct value look_up(struct render *r, const struct scope *scope, struct value name)
{
    for (; scope; scope = scope->outer) {
        const struct value *found = dict_find(r, &scope->names, name);
        if (found)
            return *found;
    }
    bool is_function = string_is_among(
        name.string, "cycler dict joiner lipsum namespace raise_exception range strftime_now");
    return (struct value){.kind = is_function ? KIND_FUNCTION : KIND_UNDEFINED, .string = name.string};
}

static OUT_OF_LINE void assign(struct render *r, struct scope *scope, const struct node *target,
                               struct value v)
{
    if (target->kind == NODE_NAME) {
        dict_set(r, &scope->names, target->value, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        struct value owner = look_up(r, scope, target->left->value);
        if (owner.kind != KIND_NAMESPACE)
            value_refuse(r, owner, "a namespace");
        dict_set(r, owner.dict, target->value, v);
    } else {
        struct list items = value_items(r, v);
        size_t count = 0;
        for (const struct node *part = target->right; part; part = part->next)
            assign(r, scope, part, list_at(items, count++));
        if (count != items.length)
            render_fail(r, ERR_ARGUMENT, "found %u values to unpack, expected %zu", items.length, count);
    }
}

/* The condition is tried as late as Jinja tries it, since the body may change what it reads. */
static OUT_OF_LINE bool loop_reaches(struct render *r, struct loop *loop, int64_t index)
{
    while (loop->items.length <= index && loop->waiting.length) {
        struct value item = list_at(loop->waiting, 0);
        loop->waiting.start++;
        loop->waiting.length--;
        struct scope *scope = open_scope(r, loop->outer);
        assign(r, scope, loop->statement->left, item);
        if (value_is_true(evaluate(r, scope, loop->statement->condition)))
            list_push(r, &loop->items, item);
    }
    return index < loop->items.length;
}

static struct value loop_attribute(struct render *r, struct loop *loop, struct string name)
{
    if (string_is_among(name, "index index0"))
        return INTEGER(loop->index + string_is(name, "index"));
    if (string_is(name, "first"))
        return BOOLEAN(loop->index == 0);
    if (string_is(name, "previtem"))
        return loop->index ? list_at(loop->items, loop->index - 1) : UNDEFINED;
    if (string_is_among(name, "last nextitem")) {
        bool has_next = loop_reaches(r, loop, loop->index + 1);
        return string_is(name, "last") ? BOOLEAN(!has_next) : list_at(loop->items, loop->index + 1);
    }
    if (!string_is_among(name, "length revindex revindex0"))
        render_fail(r, ERR_UNSUPPORTED, "loop.%.*s is not supported", STRING_PRINT(name));
    loop_reaches(r, loop, INT64_MAX);
    int64_t n_passed = string_is(name, "length") ? 0 : loop->index + string_is(name, "revindex0");
    return INTEGER(loop->items.length - n_passed);
}

static struct value capture(struct render *r, struct scope *scope, const struct node *body)
{
    struct string output = {0};
    run(r, scope, body, &output);
    return STRING(output);
}

static OUT_OF_LINE struct scope *bind_parameters(struct render *r, struct value macro, struct call *call)
{
    struct scope *scope = open_scope(r, macro.macro.scope);
    size_t index = 0;
    for (const struct node *parameter = macro.macro.definition->right; parameter;
         parameter = parameter->next) {
        struct value name = parameter->left->value, v = {.kind = KIND_UNDEFINED, .string = name.string};
        const struct value *named = dict_find(r, &call->named, name);
        call->n_taken += index < call->positional.length || named;
        if (index < call->positional.length)
            v = list_at(call->positional, index++);
        else if (named)
            v = *named;
        else if (parameter->right)
            v = evaluate(r, scope, parameter->right);
        dict_set(r, &scope->names, name, v);
    }
    call->name = macro.macro.definition->value.string;
    call_finish(r, call, NONE);
    return scope;
}

/* Items and positional arguments go to the list; entries and named arguments go to the dict. */
static OUT_OF_LINE void collect(struct render *r, struct scope *scope, const struct node *node,
                                struct list *list, struct dict *dict)
{
    for (const struct node *item = node->right; item; item = item->next) {
        if (item->kind == NODE_PAIR) {
            struct value key = node->kind == NODE_DICT ? evaluate(r, scope, item->left) : item->left->value;
            dict_set(r, dict, key, evaluate(r, scope, item->right));
        } else {
            list_push(r, list, evaluate(r, scope, item));
        }
    }
    r->line = node->line;
}

static OUT_OF_LINE struct value evaluate_call(struct render *r, struct scope *scope, const struct node *node)
{
    bool is_method = node->kind == NODE_CALL && node->left->kind == NODE_ATTRIBUTE;
    const struct node *named = is_method ? node->left : node;
    struct call call = {.name = named->value.string, .subject = evaluate(r, scope, named->left)};
    collect(r, scope, node, &call.positional, &call.named);
    if (node->kind != NODE_CALL)
        return node->kind == NODE_TEST ? call_test(r, &call) : call_filter(r, &call);
    if (is_method)
        return call_method(r, &call);
    if (call.subject.kind != KIND_MACRO)
        return call_function(r, &call);
    struct value text =
        capture(r, bind_parameters(r, call.subject, &call), call.subject.macro.definition->body);
    r->line = node->line;
    return text;
}

static OUT_OF_LINE struct value evaluate_collection(struct render *r, struct scope *scope,
                                                    const struct node *node)
{
    struct value subject = node->kind == NODE_SLICE ? evaluate(r, scope, node->left) : UNDEFINED;
    struct list items = {0};
    struct dict *dict = node->kind == NODE_DICT ? render_allocate(r, sizeof *dict) : NULL;
    collect(r, scope, node, &items, dict);
    if (node->kind == NODE_SLICE)
        return value_slice(r, subject, items);
    if (dict)
        return (struct value){.kind = KIND_DICT, .dict = dict};
    return SEQUENCE(node->kind == NODE_LIST ? KIND_LIST : KIND_TUPLE, items);
}

/* The nodes that begin by evaluating their left. */
static OUT_OF_LINE struct value apply(struct render *r, struct scope *scope, const struct node *node,
                                      struct value left)
{
    if (node->kind == NODE_NOT)
        return BOOLEAN(!value_is_true(left));
    if (node->kind == NODE_AND || node->kind == NODE_OR)
        return value_is_true(left) == (node->kind == NODE_OR) ? left : evaluate(r, scope, node->right);
    if (node->kind == NODE_COMPARE) {
        for (const struct node *link = node->right; link; link = link->next) {
            struct value right = evaluate(r, scope, link->right);
            if (!value_operate(r, link->operation, left, right).integer)
                return BOOLEAN(false);
            left = right;
        }
        return BOOLEAN(true);
    }
    struct value right = node->right ? evaluate(r, scope, node->right) : node->value;
    if (node->kind == NODE_BINARY)
        return value_operate(r, node->operation, left, right);
    if (left.kind == KIND_LOOP)
        return loop_attribute(r, left.loop, value_string(r, right));
    return node->kind == NODE_ITEM ? value_item(r, left, right) : value_attribute(r, left, right.string);
}

static struct value evaluate(struct render *r, struct scope *scope, const struct node *node)
{
    r->line = node->line;
    render_descend(r);
    struct value v;
    switch (node->kind) {
    case NODE_LITERAL:
        v = node->value;
        break;
    case NODE_NAME:
        v = look_up(r, scope, node->value);
        break;
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
    case NODE_SLICE:
        v = evaluate_collection(r, scope, node);
        break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST:
        v = evaluate_call(r, scope, node);
        break;
    case NODE_CHOICE:
        v = evaluate(r, scope, value_is_true(evaluate(r, scope, node->condition)) ? node->left : node->right);
        break;
    case NODE_CAPTURE:
        v = capture(r, open_scope(r, scope), node->body);
        break;
    default:
        v = apply(r, scope, node, evaluate(r, scope, node->left));
    }
    r->depth--;
    return v;
}

static OUT_OF_LINE enum flow run_for(struct render *r, struct scope *outer, const struct node *node,
                                     struct string *output)
{
    struct loop *loop = render_allocate(r, sizeof *loop);
    *loop = (struct loop){.statement = node, .outer = outer};
    *(node->condition ? &loop->waiting : &loop->items) = value_items(r, evaluate(r, outer, node->right));
    struct scope *around = open_scope(r, outer);
    dict_set(r, &around->names, STRING(string_own(r, "loop")),
             (struct value){.kind = KIND_LOOP, .loop = loop});

    bool has_finished_one = false; /* Jinja runs `else` unless an iteration reached its end */
    for (; loop_reaches(r, loop, loop->index); loop->index++) {
        struct scope *scope = open_scope(r, around);
        assign(r, scope, node->left, list_at(loop->items, loop->index));
        enum flow flow = run(r, scope, node->body, output);
        has_finished_one |= flow == FLOW_ON;
        if (flow == FLOW_BREAK)
            break;
    }
    return has_finished_one ? FLOW_ON : run(r, open_scope(r, outer), node->otherwise, output);
}

/* A chain of `elif` is followed here, so that its length costs no depth. */
static const struct node *choose_branch(struct render *r, struct scope *scope, const struct node *node)
{
    for (; node && node->kind == NODE_IF && !node->next; node = node->otherwise)
        if (value_is_true(evaluate(r, scope, node->condition)))
            return node->body;
    return node;
}

static enum flow run(struct render *r, struct scope *scope, const struct node *body, struct string *output)
{
    render_descend(r);
    enum flow flow = FLOW_ON;
    for (const struct node *node = body; node && flow == FLOW_ON; node = node->next) {
        if (node->kind == NODE_PRINT) {
            string_append(r, output, print_text(r, evaluate(r, scope, node->left)));
        } else if (node->kind == NODE_IF) {
            bool holds = value_is_true(evaluate(r, scope, node->condition));
            flow = run(r, scope, holds ? node->body : choose_branch(r, scope, node->otherwise), output);
        } else if (node->kind == NODE_FOR) {
            flow = run_for(r, scope, node, output);
        } else if (node->kind == NODE_SET) {
            assign(r, scope, node->left, evaluate(r, scope, node->right));
        } else if (node->kind == NODE_MACRO) {
            render_spend(r, 1);
            dict_set(r, &scope->names, node->value,
                     (struct value){.kind = KIND_MACRO, .macro = {node, scope}});
        } else {
            flow = node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    r->depth--;
    return flow;
}

struct string template_evaluate(struct render *r, const struct node *body, const struct dict *variables)
{
    struct scope *scope = open_scope(r, NULL);
    scope->names = *variables;
    return capture(r, scope, body).string;
}

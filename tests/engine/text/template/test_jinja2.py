"""Compares the interpreter with Jinja2, set up as Hugging Face's transformers sets it up."""

import itertools
import json
import math
import os
import random
import struct
import subprocess
import sys
import unittest
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

SKIPPED = 77  # Meson's status for it

try:
    import jinja2
    from jinja2.ext import Extension
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError:
    print("Jinja2 is not installed")
    sys.exit(SKIPPED)

OK, ARGUMENT = 0, 1
Json = dict[str, Any]


class RefusalError(Exception):
    pass


class Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise RefusalError(message)


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
)
JINJA.filters["tojson"] = tojson
JINJA.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))

HARD_TEXT = "\u3000 Grüße, 世界 🙂 'a' \"b\" \\ <&>\t\0\x1f\x7f\xad\u200b\r\n\u2028\xa0"
ARGUMENTS = {
    "city": "Zürich",
    "days": 3,
    "ratio": 0.1,
    "whole": 2.0,
    "exact": True,
    "nothing": None,
    "range": [1e-7, 1e16, -0.0, -12, "it's", HARD_TEXT, [], {}],
    "where": {"z": {"lat": 47.37}, "a": [None, False]},
}
PROPERTIES = {
    "city": {"type": "string", "description": " Its name ", "enum": ["Zürich", "北京"]},
    "range": {"type": ["array", "null"], "items": {"type": "number", "minimum": 0.5}, "default": None},
    "items": {"type": "boolean", "default": False, "maximum": 1e21},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": HARD_TEXT,
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    },
    {"type": "function", "function": {"name": "time", "parameters": {}, "strict": True}},
]


def say(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def call(arguments: object, call_id: str = "abcdefghi") -> Json:
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(content: object) -> Json:
    return say("tool", content, tool_call_id="abcdefghi")


ASK, REPLY = say("user", "Why?"), say("assistant", "Because.")
CALL = say("assistant", "", tool_calls=[call(ARGUMENTS)])
CONVERSATIONS = [
    [],
    [ASK],
    [ASK, REPLY],
    [ASK, ASK],
    [REPLY],
    [say("user", HARD_TEXT), say("assistant", HARD_TEXT), say("user", ""), REPLY, ASK],
    [ASK, say("assistant", "<think>\nHm.\n</think>\n\nSo."), ASK, say("assistant", "a</think>b")],
    [
        ASK,
        say("assistant", "So.", reasoning_content="\nHm. "),
        ASK,
        say("assistant", "", reasoning_content="Ah"),
    ],
    [say("user", parts("One. ", HARD_TEXT)), say("assistant", parts("Two.")), ASK],
    [say("user", [{"type": "image"}, *parts("What?"), {"type": "video"}])],
    [say("user", [{"type": "sound"}])],
    [ASK, CALL, result("Sun")],
    [ASK, CALL, result(ARGUMENTS), REPLY, say("user", "And?")],
    [
        ASK,
        say("assistant", "Wait.", tool_calls=[call({}), call({"a": "b"})]),
        result("1"),
        result(parts("2")),
    ],
    [ASK, say("assistant", None, tool_calls=[call('{"a": 1}')]), result(HARD_TEXT)],
    [ASK, {"role": "assistant", "tool_calls": [call({"a": "b"}, "short")]}],
    [ASK, REPLY, say("user", "<tool_response>x</tool_response>")],
    [ASK, say("system", "Late."), say("critic", "No.")],
    [ASK, say("critic", "No.")],
    [say("user", None)],
    [say("user", 7)],
    [{"role": "user"}],
    [{"content": "No role."}],
]
OPENINGS = [[], [say("system", " Be brief. ")], [say("system", parts("Be", " brief."))]]
SETTINGS: list[Json] = [
    {},
    {"add_generation_prompt": False, "tools": []},
    {"enable_thinking": False, "tools": TOOLS},
    {"enable_thinking": True, "preserve_thinking": True, "reasoning_effort": "low", "add_vision_id": True},
    {"preserve_thinking": False, "tools": TOOLS, "tools_in_user_message": False, "date_string": "Today"},
    {"reasoning_effort": "wild", "builtin_tools": ["weather", "code_interpreter"]},
    {"reasoning_effort": 0.5},
]


class Comparison(unittest.TestCase):
    def setUp(self) -> None:
        command = [os.environ["VOLTAIC_TEMPLATE_DRIVER"], os.environ["VOLTAIC_FIXTURES"] + "/llama.gguf"]
        self.driver = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.defaults: Json = {"add_generation_prompt": True, "tools": None, "documents": None}
        for name in ("bos_token", "eos_token"):
            self.defaults[name] = self.ours("{{" + name + "}}", {})[1]

    def tearDown(self) -> None:
        self.driver.communicate()
        self.assertEqual(self.driver.returncode, 0)

    def ours(self, source: str, variables: Json) -> tuple[int, str]:
        assert self.driver.stdin and self.driver.stdout
        self.driver.stdin.write(f"{source}\0{json.dumps({'messages': []} | variables)}\0".encode())
        self.driver.stdin.flush()
        status, n_bytes = map(int, self.driver.stdout.readline().split())
        return status, self.driver.stdout.read(n_bytes).decode()

    def theirs(self, template: jinja2.Template, variables: Json) -> tuple[int, str | None]:
        """The message is None where Python words it."""
        try:
            return OK, template.render(self.defaults | variables)
        except RefusalError as refusal:
            return ARGUMENT, f"the chat template refuses this conversation: {refusal}"
        except (jinja2.TemplateRuntimeError, ArithmeticError, LookupError, TypeError, ValueError):
            return ARGUMENT, None

    def compare(self, source: str, cases: list[Json]) -> int:
        """Returns how many of the cases gave a text."""
        template = JINJA.from_string(source)
        n_texts = 0
        for variables in cases:
            before = self.theirs(template, variables)
            status, text = self.ours(source, variables)
            if (status, text) != before:  # the date may have changed meanwhile
                want_status, want_text = self.theirs(template, variables)
                context = f"{source[:200]!r} with {variables}"
                self.assertEqual(status, want_status, f"{text}: {context}")
                self.assertEqual(text, text if want_text is None else want_text, context)
            n_texts += status == OK
        return n_texts


class Language(Comparison):
    def test_the_table_of_cases_is_what_jinja2_does(self) -> None:
        variables, *lines = Path(__file__).with_name("cases.txt").read_text(encoding="utf-8").split("\n")
        for source, _, want in (line.replace("⏎", "\n").partition(" ==> ") for line in lines if line):
            with self.subTest(source=source):
                if want.startswith("!FORMAT"):
                    self.assertRaises((jinja2.TemplateSyntaxError, SyntaxError), JINJA.from_string, source)
                elif not want.startswith(("!UNSUPPORTED", "!LIMIT")):
                    status, text = self.theirs(JINJA.from_string(source), json.loads(variables))
                    self.assertEqual(
                        "!ARGUMENT" if status else f"[{text}]", want.split()[0] if status else want
                    )

    def test_floats(self) -> None:
        patterns = random.Random(1).randbytes(8 * 2000)
        numbers = [x for (x,) in struct.iter_unpack("d", patterns) if math.isfinite(x)]
        numbers += [2.0**n for n in range(-1074, 1024)] + [
            x * 10.0**n for n in range(-8, 24) for x in (1, 1.25)
        ]
        self.assertEqual(self.compare("{{ x | join('\n') }}", [{"x": numbers}]), 1)

    def test_characters(self) -> None:
        # Later versions of Unicode assign nothing new here.
        codes = [*range(0x370), *range(0x2000, 0x2065), 0x1680, 0x3000, 0xE000, 0xFEFF, 0x1F642, 0x10FFFF]
        source = "{% for c in x %}{{ [c, c | trim] }}{{ c | tojson }}{{ c | tojson(true) }}\n{% endfor %}"
        self.assertEqual(self.compare(source, [{"x": "".join(map(chr, codes))}]), 1)

    def test_slices(self) -> None:
        bounds = [None, -9, -5, -2, 0, 1, 4, 5, 9]
        cases = [{"a": a, "b": b, "c": c} for a in bounds for b in bounds for c in (None, 2, -1, -3)]
        self.assertEqual(
            self.compare("{{ 'aé世🙂e'[a:b:c] }}{{ [1, 2, 3, 4, 5][a:b:c] }}", cases), len(cases)
        )

    def test_white_space_around_tags(self) -> None:
        choose = random.Random(2).choice

        def pieces() -> Iterator[str]:
            for _ in range(4):
                yield from (choose(["", " ", "\t", "\n", "\r\n", "\r", "x", "\xa0"]) for _ in range(3))
                left, right = choose(["", "", "-", "+"]), choose(["", "", "-", "+"])
                tags = [
                    f"%{left} set a = 1 {right}%",
                    f"#{left} c {right}#",
                    f"{{{left} 1 {right.strip('+')}}}",
                ]
                yield "{" + choose(tags) + "}"
            yield choose(["", " ", "\n", "\n\n", "x\r\n"])

        for _ in range(300):
            self.assertEqual(self.compare("".join(pieces()), [{}]), 1)


class Templates(Comparison):
    def test_real_templates(self) -> None:
        data = Path(os.environ["VOLTAIC_TEST_DATA"])
        paths = sorted([*data.glob("templates/*.jinja"), *data.glob("next/templates/*.jinja")])
        self.assertTrue(paths)
        cases = [
            {"messages": opening + conversation, **settings}
            for opening, conversation, settings in itertools.product(OPENINGS, CONVERSATIONS, SETTINGS)
        ]
        for path in paths:
            with self.subTest(template=path.name):
                self.assertGreater(self.compare(path.read_text(encoding="utf-8"), cases), len(cases) // 5)


if __name__ == "__main__":
    if "Templates" in sys.argv and "VOLTAIC_TEST_DATA" not in os.environ:
        print("VOLTAIC_TEST_DATA is not set")
        sys.exit(SKIPPED)
    unittest.main()

"""No failure or skip is counted as a pass."""

import unittest

from run_tests import count_cases

PASS = "[ RUN      ] a\n[       OK ] a\n"
SKIP = "[ RUN      ] b\nno card\n[  SKIPPED ] b\n"
FAIL = "[ RUN      ] c\n[  FAILED  ] c\n"
SUMMARY = "[  FAILED  ] 1 test(s), listed below:\n[  FAILED  ] c\n"


class Counts(unittest.TestCase):
    def test_outcomes(self) -> None:
        for result, output, expected in [
            ("OK", PASS + SKIP + PASS, {"passed": 2, "skipped": 1}),
            ("FAIL", PASS + FAIL + SUMMARY, {"passed": 1, "failed": 1}),
            ("TIMEOUT", PASS + "[ RUN      ] d\n", {"passed": 1, "failed": 1}),
            ("FAIL", PASS, {"passed": 1, "failed": 1}),
            ("OK", FAIL, {"failed": 1}),
            ("FAIL", "", {"failed": 1}),
            ("SKIP", "", {"skipped": 1}),
            ("OK", "", {"passed": 1}),
        ]:
            with self.subTest(result=result, output=output):
                self.assertEqual(dict(count_cases(result, output)), expected)


if __name__ == "__main__":
    unittest.main()

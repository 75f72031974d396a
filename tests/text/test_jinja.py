"""Equality with jinja2, one feature at a time."""

import itertools
import random

import pytest

from tests.text.jinja_reference import compare
from tests.text.sample_texts import SAMPLES

VARIABLES = {
    "text": " \u3000Héllo, wörld 😀 ß\n",
    "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "c", "a"],
    "object": {"z": 1, "a": [1.5, None, True], "é": {"q": 'it\'s "x"\n'}, "e": {}, "l": []},
    "people": [
        {"name": "b", "age": 30, "pet": {"kind": "cat"}},
        {"name": "A", "age": 20, "pet": {"kind": "dog"}},
        {"name": "c", "age": 30, "pet": {}},
    ],
    "large": [2**64 - 1, -(2**63), 1e16, 1e15, 1e-5, 0.0001, 0.1, -0.0, 1.5e300, 123456.789],
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7.5 // -2, 7.5 % -2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2
1_000, 1e3, 2.5E-3, true + True, +1, - -1, -1 | abs, 'a' 'b', (), (1,), [1, 2,], {1: {2: 3}}
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0\d', "it's", '{{ }} %}'
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 != '1', 'a' <= 'b', [1, 2] < [1, 3], (1,) == [1], 2 >= 2
0 or '' or 'x', 1 and [] and 2, not 1 == 2, not nothing and 1, missing or none
'a' if 0 else 'b' if 1 else 'c', ('x' if false) ~ 1 ~ nothing ~ [1] ~ missing, 1 ~ 2 * 3
'ö' in text, 2 not in numbers, 'z' in object, 1 in missing, object == object.copy()
text[2], text[-2], text[99], text[-99], text[2:7], text[::-1], text[-3::-2], text[1:-1:3], text[5:2]
numbers[-1], numbers[9], numbers[1:], numbers[::-1], numbers[:-9], people.0.pet.kind, nothing.x
object.z, object['é'].q, object.get('z'), object.get('y'), object.get('y', 2), object.y
object['items'] is defined, object.items() | list, object.keys() | list, object.values() | length
numbers.index(2), numbers.count(1), numbers.append is defined, [1] + [2], [0] * 3, 2 * 'ab'
object, large, nothing, true, namespace(a=1), dict(a=1, b=2), dict([('a', 1)], b=2)
dict({'a': 1}, c=3, **{'b' ~ 1: 2, 'a': 0})
object | tojson, large | tojson, {1: 2, none: 1.0, false: (1,)} | tojson
object | tojson(indent=2), object | tojson(indent='\t', sort_keys=true), numbers | tojson(indent=0)
object | tojson(separators=(',', ':')), text | tojson(ensure_ascii=true), '<&>' | tojson
text.strip(), text.lstrip(), text.rstrip('\nß '), text | trim, 'xax' | trim('x'), nothing | trim
text.split(), text.split('l'), text.split(none, 1), text.rsplit('l', 1), text.rsplit(maxsplit=1)
text.startswith(' '), text.endswith(('x', '\n')), text.startswith('H', 2)
'a\r\nb\n'.splitlines(true), 'a\n\nb'.splitlines(), ''.split(), ''.split(','), 2 | float
text.find('w'), text.find('l', 6), text.rfind('l'), text.find('?'), text.index('ö'), text.count('l')
text.replace('l', 'L', 2), 'aé'.replace('', '-'), ''.replace('', '-'), text | replace('l', 1)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), 'abc'.removesuffix('x'), '-'.join(words)
text.upper(), text | lower, "it's a-b 1x" | title, "it's a-b 1x".title(), 'éCOLE' | capitalize
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'A1'.isupper()
'%s %r %5d|%-4s|%04d %.2f %x %e %g %%' % ('a', 'b', 3.7, 'é', -5, 2.675, 255, 1.5, 1e-7)
'%(z)s' % object, '%s' % numbers, '%s-%s' | format(1, 2), '%(a).2s' | format(a='xyz')
'{} {} {{}}'.format(1, 'a'), '{1}{0}{x}'.format('a', 'b', x=nothing)
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true), '' | indent
'<' + ('<' | safe) + '"', '<' ~ ('<' | safe), "<a href='x'>&" | e | e, '<' + (' >' | safe | trim)
missing | default('x'), nothing | default('x'), '' | d('x', true), missing | default(other)
'42' | int, ' -4.7 ' | int, 'x' | int(5), nothing | int, 'ff' | int(base=16), '1e3' | float
2.5 | round, 2.675 | round(2), 7 | round, 2.11 | round(1, 'ceil'), 2.9 | round(0, 'floor') | int
text | length, object | count, missing | length, text | list, object | list, text | reverse
numbers | first, numbers | last, text | first, [] | first, object | first, numbers | reverse | list
words | sort, words | sort(true, true), people | sort(attribute='age', reverse=true)
words | unique | list, numbers | sum, people | sum('age', 1), words | max
people | min(attribute='age'), [] | max, people | unique(attribute='age') | list
{'b': 1, 'A': 2} | dictsort, {'b': 1, 'a': 2} | dictsort(by='value'), object | items | list
numbers | join, numbers | join(', '), people | join('/', attribute='name'), missing | items | list
people | map(attribute='pet.kind', default='-') | list, words | map('replace', 'a', 'x') | join
[[1], [2]] | map(attribute='0') | list, nothing | map('upper') | list, nothing | select | list
numbers | select('odd') | list, numbers | reject('in', [1]) | list, [0, 1, ''] | select | list
people | selectattr('age', '>', 20) | list, people | rejectattr('pet.kind', 'defined') | first
people | selectattr('name', 'equalto', 'c') | list | length, 'yes' if [] | select else 'no'
9 is divisibleby 3, 9 is not divisibleby(2), 2 is even, 1 is in numbers, 'a' is lower, 1 is ge 1
nothing is sameas none, 0 is sameas false, numbers is sameas numbers, 1 is lt 2 and 2 is ne 2
range(3) | list, range(1, 9, 3) | list, range(3, 0, -1) | list, range(5)[-1], strftime_now('%Y')
""".strip().splitlines()

STATEMENTS = [
    "{% if 0 %}a{% elif nothing %}b{% elif 1 %}c{% else %}d{% endif %}",
    "{% if 0 %}{{ 1 | unknown_filter }}{% endif %}",
    "{% for n in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n, loop.last, loop.length }}{% else %}none{% endfor %}",
    "{% for n in missing %}x{% else %}none{% endfor %}",
    "{% for n in numbers %}{% break %}{% else %}else{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% elif n == 2 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{% for k in object %}{{ a, c, k, loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% set s = namespace(done=false) %}{% for n in numbers if not s.done %}{{ n }}"
    "{% set s.done = n == 1 %}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x, n }}",
    "{% set a, b = 1, 2 %}{% if a %}{% set numbers = numbers[b:] %}{% endif %}{{ numbers }}",
    "{% set x | trim | upper %} a{% set y = 1 %}{{ y }} {% endset %}{{ x, y }}",
    "{% filter replace('a', 'b') | upper %}a{{ 'a' }}{% endfilter %}",
    "{% generation %}a{% set y = 1 %}{% endgeneration %}{{ y }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c, late }}{% endmacro %}{% set late = 1 %}"
    "{{ m(1) }}{{ m(1, c=3) }}{{ m() | length }}{{ m(1, missing) }}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(50) }}",
    "{% macro m(s) %}{% set s.n = s.n + 1 %}{{ n }}{% endmacro %}{% set s = namespace({'n': 0}) %}"
    "{% for n in numbers %}{{ m(s) }}{% endfor %}{{ s.n }}",
    "a\n  {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "a\r\nb\rc { } {{ '\r\n' }}\n\n",
]

FAILURES = r"""
{{ missing.x }}
{{ missing[0] }}
{{ missing + 1 }}
{{ missing() }}
{{ missing | tojson }}
{{ 'a' + 1 }}
{{ 'a' + nothing }}
{{ 1 < 'a' }}
{{ 1 in 'a' }}
{{ 1 / 0 }}
{{ -'a' }}
{{ nothing | length }}
{{ nothing[1:] }}
{{ numbers[::0] }}
{{ numbers | select | length }}
{{ numbers.append(1) }}
{{ object.update(a=1) }}
{{ text.split('') }}
{{ text | trim(1, 2) }}
{{ '%s %s' % 1 }}
{{ range(200000) }}
{{ raise_exception('no') }}
{% for x in nothing %}{% endfor %}
{% set a, b = numbers %}
{% set object.z = 2 %}
{% macro m(a) %}{% endmacro %}{{ m(b=1) }}
{% if 1 %}{{ 1 | unknown_filter }}{% endif %}
{% if 1 %}
{% endif %}
{% break %}
{{ 1 +
{{ (1 }}
{{ 'a }}
{{ a b }}
{# a
""".strip().splitlines()


@pytest.mark.parametrize("source", [f"{{{{ [{line}] }}}}" for line in EXPRESSIONS] + STATEMENTS)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_renders(probe, source):
    assert compare(probe, source, VARIABLES) is not None


@pytest.mark.parametrize("source", FAILURES)
def test_fails(probe, source):
    assert compare(probe, source, VARIABLES) is None


@pytest.mark.parametrize("arguments", ["a=1, **{'a': 2}", "**{1: 2}", "**[1]", "**{}, 1"])
def test_unpacks_only_a_dict_of_new_names(probe, arguments):
    assert compare(probe, f"{{{{ dict({arguments}) }}}}", {}) is None


def test_type_tests(probe):
    tests = "defined undefined none boolean true false integer float number string mapping"
    values = "missing nothing true false 0 1.0 text numbers (1,) object object.keys() range"
    for test in [*tests.split(), "iterable", "sequence", "callable"]:
        checks = ", ".join(f"{value} is {test}" for value in values.split())
        assert compare(probe, f"{{{{ {checks} }}}}", VARIABLES)


def test_strings_of_any_script(probe):
    source = (
        "{{ [s], s | tojson, s | tojson(true), s | length, s | trim, s.split(), s.splitlines() }}"
        "{{ s | upper }}{{ s | lower }}{{ s[3:-3:2] }}"
    )
    for sample in SAMPLES:
        assert compare(probe, source, {"s": sample})


def test_slices(probe):
    bounds = ["", "0", "2", "-2", "9", "-9"]
    slices = map(":".join, itertools.product(bounds, bounds, ["", "2", "-1", "-3"]))
    source = "".join(f"{{{{ 'aé中😀z'[{part}], numbers[{part}] }}}}" for part in slices)
    assert compare(probe, source, VARIABLES)


def test_white_space_control(probe):
    generator = random.Random(1)

    def tag(opening, body, closing):
        after = generator.choice(["", "", "-"] + ["+"] * (closing != "}}"))
        return f"{opening}{generator.choice(['', '', '-', '+'])} {body} {after}{closing}"

    def part():
        tags = [tag("{%", "set x = 1", "%}"), tag("{{", "1", "}}"), tag("{#", "note", "#}")]
        return generator.choice([*tags, "a", " ", "\t", "\n", "\n", "\r\n", "\u00a0"])

    for _ in range(500):
        assert compare(probe, "".join(part() for _ in range(10)), {}) is not None

import cmake_stable
import six


def test_twice():
    assert isinstance(cmake_stable.twice(21), six.integer_types)
    assert cmake_stable.twice(21) == 42

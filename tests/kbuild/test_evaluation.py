"""Code that GCC and clang may evaluate differently must be found, and common code left alone."""

import pytest

from kbuild.launcher.evaluation import depends_on_order

DEPENDS = [
    "f(x.size(0), std::move(x))",
    "f(at::rand({2}), at::rand({3}))",
    "f(a[i++], b[i])",
    "f(x.add_(1), x.sum())",
    "f(n += 1, n)",
    "auto noise = at::randn({2}) - at::randn({2});",
    "int take(int*& p) { return *p++; } int g(int* p) { return f(take(p), take(p)); }",
    "int bump(int& x) { x = x + 1; return x; } int g(int y) { return f(bump(y), y); }",
    "int n; int grow(int by) { n += by; return by; } int g() { return f(grow(1), n); }",
    "int id(int by) { static int n = 0; return n += by; } int g() { return f(id(1), id(2)); }",
    "struct S { int at; int get() { return at++; } }; int g(S s) { return f(s.get(), s.get()); }",
    "struct S { int at; int get(int n) { this->at += n; return at; } }; int g(S s) { f(s.get(1), s.at); }",
    "struct C { int n; int operator()(int by) { return n += by; } }; int g() { C c; return f(c(1), c(2)); }",
    "int g() { int n = 0; auto add = [&](int by) { return n += by; }; return f(add(1), add(2)); }",
    "int set(int* p, int v) { p[0] = v; return v; } int g(int* q) { return f(set(q, 1), q[0]); }",
    "int set(int* p) { return *p = 1; } int via(int* p) { return set(p); } int g(int* q) { f(via(q), *q); }",
    "T halve(T t) { t.div_(2); return t; } T g(T x) { return f(halve(x), x.sum()); }",
    "int add(V& v) { v.push_back(1); return 0; } int g(V v) { return f(add(v), v.size()); }",
    "int parse(S& in) { int n; in >> n; return n; } P g(S s) { return P(parse(s), parse(s)); }",
    "long elsewhere(long size); long g() { return f(elsewhere(1), elsewhere(2)); }",
    "template <class T> T put(T& a) { return a = 1; } int g(int x) { return f(put<int>(x), x); }",
    "int count(int n) { int& m = total; ++m; return n; } int g() { return f(count(1), count(2)); }",
    "g(s->buf[s->pos++], s->buf[s->pos++])",
    "int take(int* p) { return (*p)++; } int f(int n) { return g(take(&n), take(&n)); }",
    "int bump(int by) { return n += by; } int peek(int a) { return n + a; } int x = g(bump(1), peek(2));",
    "std::uniform_int_distribution<int> dist{0, 9}; int x = g(dist(mt), dist(mt));",
    "P f(std::istream& in) { return P(in.get(), in.get()); }",
    "g(x.size(0), std::forward<X>(x))",
    "g(p->n, p.release())",
    "g(at::relu_(x), x.sum())",
    "g(n = 3, n)",
    "y = x.sigmoid() * x.relu_().add(1);",
    "return x.sum() > x.zero_();",
    "template <class T> T take(int*& p) { return *p++; } int x = g(take<V<int>>(p), take<V<int>>(p));",
]
INDEPENDENT = [
    "f(x.size(0), x.size(1), std::move(y), x.options())",
    "for (int i = 0; i < n; i++, j += i) f(i, 1);",
    'f("i++, i", i)',
    "extern void *allocate(void); Node* first(Node* list);",
    "if (kind == SUM || kind == MEAN) n = f(p == 0 ? 1 : p[0]);",
    "x = f(a) + x; x += x.mul(2); x = x.add_(1) + y;",
    # A pattern that backtracks over subscripts would never finish this.
    "void f(A o, A v) { o[n][c] = " + " + ".join(["w * v[n][c][z + 1][i[y]][x + 1]"] * 40) + "; }",
    'f(named("a"), named("b"))',
    "float dot(const V& a, const V& b) { float s = a.x * b.x; s += a.y * b.y; return s; }"
    "float g(V a, V b) { return std::max(dot(a, b), dot(b, b)) / dot(a, a); }",
    "int sum(const int* p, int n) { int a, b; a = b = 0; for (int i = 0; i < n; ++i) a += p[i]; return a; }"
    "int g(int* p) { return f(sum(p, 1), sum(p, 2)); }",
    "struct V { int x; V(int a) { x = a; } }; V g() { return f(V(1), V(2)); }",
    "T kernel(T a, T b); T g(T a, T b) { if (a.is_cuda()) return kernel(a, b); return f(kernel(a, a), 1); }",
]


@pytest.mark.parametrize("code", DEPENDS)
def test_a_dependence_is_found(code):
    assert depends_on_order(code.encode())


@pytest.mark.parametrize("code", INDEPENDENT)
def test_other_code_is_left_alone(code):
    assert not depends_on_order(code.encode())

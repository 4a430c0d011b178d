/* Integer expressions of a call's variables, built by templates/lib/expr.lua and evaluated at every
 * launch. Division rounds down, as in Lua. */
#ifndef KILN_GENERATOR_EXPR_H
#define KILN_GENERATOR_EXPR_H

#include <stdbool.h>
#include <stdint.h>

enum expr_op {
    EXPR_CONSTANT,
    EXPR_VARIABLE,
    EXPR_ADD,
    EXPR_SUBTRACT,
    EXPR_MULTIPLY,
    EXPR_DIVIDE,
    EXPR_MODULO,
    EXPR_MIN,
    EXPR_MAX,
    EXPR_CEIL_POW2
};

struct expr {
    enum expr_op op;
    int64_t value; /* the constant, or the variable's index */
    const struct expr *left, *right;
};

union value {
    int64_t integer;
    double real;
};

int64_t kiln_expr_apply(const struct expr *expr, const union value *variables, bool *fault);

/* Sets `*fault` on overflow or division by zero, and otherwise leaves it as it is. Most of what a
 * launch evaluates is leaves, which take no call. */
static inline int64_t kiln_expr_evaluate(const struct expr *expr, const union value *variables,
                                         bool *fault) {
    if (expr->op == EXPR_CONSTANT) return expr->value;
    if (expr->op == EXPR_VARIABLE) return variables[expr->value].integer;
    return kiln_expr_apply(expr, variables, fault);
}

#endif

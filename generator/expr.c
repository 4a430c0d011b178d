#include "generator/expr.h"

int64_t kiln_expr_apply(const struct expr *expr, const union value *variables, bool *fault) {
    int64_t a = kiln_expr_evaluate(expr->left, variables, fault);
    int64_t b = expr->right ? kiln_expr_evaluate(expr->right, variables, fault) : 0;
    int64_t result = 0;
    switch (expr->op) {
    case EXPR_ADD: *fault |= __builtin_add_overflow(a, b, &result); return result;
    case EXPR_SUBTRACT: *fault |= __builtin_sub_overflow(a, b, &result); return result;
    case EXPR_MULTIPLY: *fault |= __builtin_mul_overflow(a, b, &result); return result;
    case EXPR_MIN: return a < b ? a : b;
    case EXPR_MAX: return a > b ? a : b;
    case EXPR_CEIL_POW2:
        if (a > INT64_C(1) << 62) break;
        return a <= 1 ? 1 : INT64_C(1) << (64 - __builtin_clzll((uint64_t)a - 1));
    case EXPR_DIVIDE:
    case EXPR_MODULO: {
        if (b > 0 && !(b & (b - 1))) /* as most are, and a division takes as long as ten terms */
            return expr->op == EXPR_DIVIDE ? a >> __builtin_ctzll((uint64_t)b) : a & (b - 1);
        if (b == 0 || (a == INT64_MIN && b == -1)) break;
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        return expr->op == EXPR_DIVIDE ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
    }
    default: break;
    }
    *fault = true;
    return 0;
}

from tests.operators.operands import random_quantized, recurrence  # noqa: F401

// The rows of the tables in `kernels/plan.py`.
#pragma once

struct alignas(16) Block {
  int request, token, rows, position;
};

struct alignas(16) Split {
  int request, token, q_len, kv_len, first_tile, end_tile, first_sibling, siblings;
};

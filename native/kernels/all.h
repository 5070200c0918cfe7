// Compiles the shared loops on the including file's primitives, as the table named KERNELS.
#pragma once
#include "attention.h"
#include "bandwidth.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"
#include "rows.h"
#include "sampling.h"

static void run_op(nx_pool *pool, const nx_step *step, const nx_op *op) {
    switch (op->kind) {
    case NX_LINEAR: run_linear(pool, step, &op->linear); break;
    case NX_ATTENTION: run_attention(pool, step, &op->attention); break;
    case NX_CONVOLUTION: run_convolution(pool, step, &op->convolution); break;
    case NX_DELTA_NET: run_delta_net(pool, step, &op->delta_net); break;
    case NX_ROUTE: run_route(pool, step, &op->experts); break;
    case NX_EXPERTS: run_experts(pool, step, &op->experts); break;
    case NX_MIX: run_mix(pool, step, &op->experts); break;
    case NX_SELECT: run_select(pool, step, &op->select); break;
    case NX_EVALUATE: run_evaluate(pool, step, &op->evaluate); break;
    case NX_ROTATE: run_rotate(pool, step, &op->rotate); break;
    case NX_LAYER_NORM: run_layer_norm(pool, step, &op->layer_norm); break;
    }
}

const nx_kernels KERNELS = {
    .run = run_op,
    .input_bytes = input_bytes,
    .experts_bytes = experts_bytes,
    .dequantize = dequantize,
    .read_through = read_through,
    .weigh = weigh,
    .weight_above = weight_above,
    .pick = pick,
    .top = top,
};

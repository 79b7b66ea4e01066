/* The probe's decision, and the route that a context then takes. */
#include "engine/probe.h"
#include "engine/routes.h"
#include "tests/engine/session.h"

/* Instruction rates are the published ones. Whole matmuls on Volta are projected from them. */
static const struct card_figures LOCKED_CMP = {70, 24e12, 5e12, 35e12, 5.6e12},
                                 UNLOCKED_CMP = {70, 24e12, 96e12, 35e12, 62e12},
                                 V100 = {70, 31e12, 125e12, 46e12, 80e12},
                                 H100 = {90, 130e12, 17e12, 97e12, 480e12};

/* However the timings are out by a sixth, each in either direction. */
static void expect_route(struct card_figures figures, bool loads_blas, struct route want)
{
    for (int errors = 0; errors < 16; errors++) {
        struct card_figures noisy = figures;
        double *rates[] = {&noisy.hfma2, &noisy.mma, &noisy.dp4a_matmul, &noisy.tensor_matmul};
        for (size_t i = 0; i < COUNT(rates); i++)
            *rates[i] *= errors >> i & 1 ? 7.0 / 6 : 5.0 / 6;
        assert_int_equal(may_gain_from_blas(&noisy), loads_blas);
        assert_int_equal(choose_route(&noisy).tensor_rows, want.tensor_rows);
        assert_int_equal(choose_route(&noisy).tensor_attention, want.tensor_attention);
    }
}

CASE(ON_HOST, a_locked_cmp_stays_off_its_tensor_cores)
{
    expect_route(LOCKED_CMP, false, (struct route){0, false});
}

CASE(ON_HOST, an_unlocked_cmp_and_a_v100_use_them_for_both)
{
    expect_route(UNLOCKED_CMP, true, (struct route){192, true});
    expect_route(V100, true, (struct route){192, true});
}

CASE(ON_HOST, matmul_and_attention_are_picked_apart)
{
    expect_route(H100, true, (struct route){96, false});
}

static void keep_warning(void *user, int32_t level, const char *line)
{
    if (level == VOLTAIC_LOG_WARNING)
        *(const char **)user = text_of("%s", line);
}

static enum status refuse_queue(struct device *device, struct queue **queue, struct error *err)
{
    (void)device, (void)queue;
    *err = (struct error){ERR_DEVICE, "the card was probed again"};
    return err->status;
}

CASE(ON_HOST, without_cublas_a_v100_uses_dp4a_and_says_so)
{
    const struct op_table ops = {.card = &(struct card_ops){0}};
    struct device card = {
        .api = &(struct device_api){.queue_open = refuse_queue}, .ops = &ops, .name = "CUDA0"};
    struct plan *plan = temporary(sizeof *plan);
    plan->n_stages = 1;
    plan->stages[0] = (struct stage_plan){
        .device = &card, .probe = {{70, V100.hfma2, V100.mma, 0, 0}, {ERR_UNSUPPORTED, "no cuBLAS"}, 1}};
    for (enum route_choice choice = ROUTE_AUTO; choice <= ROUTE_TENSOR; choice++) {
        struct selection selection = {.values[SELECT_ROUTE] = choice};
        struct error err;
        assert_int_equal(route_stages(plan, &selection, &err), STATUS_OK);
        assert_int_equal(plan->stages[0].route.tensor_rows, 0);
        assert_int_equal(plan->stages[0].route.tensor_attention, choice != ROUTE_DP4A);
    }
    const char *warning = "";
    log_routes(plan, &(voltaic_load_options){.log = keep_warning, .user = (void *)&warning});
    expect_phrase(warning, "CUDA0 keeps its matmuls on DP4A, because no cuBLAS");
}

CASE(ON_CARD | OWN_ROUTE, the_tensor_route_takes_wide_steps_only)
{
    if (!has_blas())
        skip();
    struct session session = START(QWEN35, device, 0);
    restart(&session, (struct setup){.selectors = "route=tensor"});
    run_one(&session, fixture_tokens(20), 20, greedy(3));
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_tensor"), 0);
    uint64_t n_narrow_gemms = reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_dp4a"); /* 0 with many SMs */
    run_one(&session, fixture_tokens(200), 200, greedy(3));
    assert_true(reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_tensor") > 0);
    assert_true(reported(&session, VOLTAIC_REPORT_KERNEL, "attention_mma") > 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "attention_prefill"), 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_dp4a"), n_narrow_gemms);
    stop(&session);
}

test_ops = executable('test_ops',
  'attention_data.c',
  'attention_oracle.c',
  'attention_trial.c',
  'compare.c',
  'experts_trial.c',
  'harness.c',
  'inputs.c',
  'matmul_trial.c',
  'memory.c',
  'products.c',
  'random.c',
  'sample_oracle.c',
  'sample_trial.c',
  'steps.c',
  'test_attention.c',
  'test_checks.c',
  'test_delta_net.c',
  'test_drafts.c',
  'test_embed.c',
  'test_expert_cache.c',
  'test_experts.c',
  'test_form_input.c',
  'test_graphs.c',
  'test_matmul.c',
  'test_narrow.c',
  'test_plain_page.c',
  'test_queues.c',
  'test_rescale.c',
  'test_sample.c',
  'test_sum_rows.c',
  'weights.c',
  dependencies: test_deps)

# The large cases would take minutes under a sanitizer.
left_out = get_option('b_sanitize') == 'none' ? [] : ['large']
foreach back_end : ['cpu', 'cuda']
  test('ops-' + back_end, test_ops, args: [back_end + '/', left_out], timeout: 600)
endforeach

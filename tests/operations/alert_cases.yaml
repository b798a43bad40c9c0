# Series of one minute's steps, in promtool's notation. Each case changes the healthy ones, and
# after forty minutes its own alert must be the only one that fires.
healthy:
  build_info: 1x40
  database_up: 1x38 0 1
  calls_total{result="answered"}: 0+600x40
  calls_total{result="denied"}: 0+30x40
  calls_total{result="unavailable"}: 0+6x40
  denials_total{rule="policy"}: 0+30x40
  overhead_seconds_bucket{le="0.05"}: 0+600x40
  overhead_seconds_bucket{le="1.0"}: 0+600x40
  overhead_seconds_bucket{le="+Inf"}: 0+600x40
  conflicts: 0x40
  needs_operator: 0x40
  oldest_in_doubt_seconds: 30x40
  oldest_pending_seconds: 600x40
  sequencer_lag_seconds: 0.2x40
  tool_paused: 0x35 1x4
  webhook_failures: 0x37 1x2
  worker_restarts_total: 0x35 1x4

EffectGatewayDown: { build_info: 1x20 stale }
EffectGatewayDatabaseAway: { database_up: 1x35 0x4 }
EffectGatewayConflict: { conflicts: 0x39 1 }
EffectGatewayNeedsOperator: { needs_operator: 1x40, oldest_in_doubt_seconds: 0+60x40 }
EffectGatewayRecoveryStalled: { oldest_in_doubt_seconds: 0+60x40 }
EffectGatewaySequencerLag: { sequencer_lag_seconds: 0x35 60+60x4 }
EffectGatewayCallsUnavailable: { 'calls_total{result="tool_unreachable"}': 0+60x40 }
EffectGatewayPolicyFailing: { 'denials_total{rule="gateway.policy_error"}': 0+1x40 }
EffectGatewayManyDenials: { 'calls_total{result="denied"}': 0+300x40 }
EffectGatewaySlow: { 'overhead_seconds_bucket{le="0.05"}': 0+500x40 }
EffectGatewayApprovalWaiting: { oldest_pending_seconds: 14000+60x40 }
EffectGatewayToolPaused: { tool_paused: 1x40 }
EffectGatewayWebhookFailing: { webhook_failures: 0+1x40 }
EffectGatewayWorkersRestarting: { worker_restarts_total: 0x30 1+1x9 }

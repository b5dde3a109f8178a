//! Which tests a quick run leaves out on which databases, so that it fits CI. Each test runs on at least one.
//!
//! They are listed as ignored. A filter, `--include-ignored` or `FUSEE_TEST_FULL_SIZE=1` runs them too.

use crate::Test;
use crate::support::Flavor;

/// MySQL shares its backend with MariaDB, and takes twice as long. It gets one in this many of their common tests.
const MYSQL_STRIDE: usize = 4;

/// The tests that take long for their size alone. Each runs on one of its databases.
const LONG: [&str; 28] = [
    "a_backlog_of_the_largest_payloads_takes_bounded_memory",
    "a_bulk_action_takes_the_filter_on_screen_and_only_the_jobs_that_it_counted",
    "a_claim_reads_little_although_the_statistics_say_the_table_is_empty",
    "a_crash_at_any_commit_changes_nothing",
    "a_dead_owners_timers_each_fire_on_one_adopter_and_the_others_at_home",
    "a_history_past_a_limit_fails_the_workflow",
    "a_job_that_kills_its_process_dies_and_its_neighbours_finish",
    "a_join_starts_once_after_all_of_its_jobs",
    "a_large_table_is_estimated_and_its_short_lanes_are_exact",
    "a_long_input_takes_bounded_memory",
    "a_loop_is_not_replayed_for_each_signal_on_any_instance",
    "a_takeover_at_any_commit_changes_nothing",
    "an_approval_and_its_deadline_that_update_one_row_have_one_winner",
    "an_operator_revives_a_dead_letter_and_changes_a_schedule_in_a_browser",
    "cancellation_against_completion",
    "each_load_test_accounts_for_its_jobs_and_removes_its_tables",
    "each_of_many_ports_gets_its_turn_beside_a_backlog",
    "every_large_cause_of_dead_letters_shows_whatever_its_age",
    "keys_stay_in_order_while_instances_are_killed",
    "large_counts_and_far_dates_neither_overflow_nor_shift",
    "many_names_can_be_awaited_at_once",
    "programs_with_the_largest_payloads_stay_within_the_stated_memory",
    "signal_against_parking",
    "signal_against_timeout",
    "thousands_of_children_each_give_their_own_value",
    "transfers_take_effect_once_under_kills_freezes_and_database_crashes",
    "unread_signals_carry_over_in_order_while_a_workflow_starts_afresh",
    "workflows_finish_when_the_database_restarts_during_their_recovery",
];

/// The choice depends on the test's name alone, so it is the same in every run.
pub fn is_in_quick_run(test: &Test, flavor: Flavor, flavors: &[Flavor]) -> bool {
    let turn: usize = test.name.bytes().map(usize::from).sum();
    match flavor {
        _ if LONG.iter().any(|name| test.name.ends_with(name)) => {
            let quick =
                Vec::from_iter(flavors.iter().filter(|&&it| it != Flavor::Mysql || flavors.len() == 1));
            *quick[turn % quick.len()] == flavor
        }
        Flavor::Mysql => {
            !(test.applies_to)(Flavor::Sqlite) && !(test.applies_to)(Flavor::Postgres)
                || turn.is_multiple_of(MYSQL_STRIDE)
        }
        _ => true,
    }
}

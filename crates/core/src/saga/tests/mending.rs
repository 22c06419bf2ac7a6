//! Signals against the clock, and upgrades.

use std::time::Duration;

use super::*;
use crate::environment::Environment;

const PAY: &str = "[[step]]\nname = 'pay'\nsignal = 'paid'\n";

fn call(name: &str, extra: &str) -> String {
    format!("[[step]]\nname = '{name}'\naction = '${{S}}/{name}'\ncompensate = '${{S}}/undo'\n{extra}\n")
}

fn at(seconds: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(seconds)
}

fn started(text: &str) -> Saga {
    let mut saga = begin(parse(text).unwrap().into());
    saga.next(at(0), |_| true);
    saga
}

fn pay(saga: &mut Saga, sent: u64, arrived: u64) {
    saga.deliver(
        mail(Content::signal("paid", b"1").unwrap(), at(sent)),
        &Environment::default(),
        at(arrived),
    );
}

fn answer_step(saga: &mut Saga, step: usize, status: u16, now: u64) -> Next {
    saga.record(step.into(), &answer(status, "{}"), &Environment::default(), at(now));
    next(saga, at(now), |_| true)
}

fn upgrade(saga: &mut Saga, text: &str) -> Result<(), String> {
    let mail = mail(Content::upgrade(parse(text).unwrap().into()), at(1));
    saga.clone().check(&mail).map_err(|unfit| unfit.to_string())?;
    saga.deliver(mail, &Environment::default(), at(1));
    Ok(())
}

#[test]
fn a_timeout_that_is_held_for_long_is_stuck_until_it_is_confirmed() {
    let mut saga = started(&format!("{PAY}timeout = '6s'"));
    for (now, is_stuck) in [(6, false), (35, false), (36, true)] {
        let expired = saga.expired_waits(at(now)).remove(0);
        saga.hold_timeout(&expired, "a route is behind", at(now));
        assert!(saga.next(at(now), |_| true).wake_at.is_some());
        assert_eq!((saga.progress.state, saga.progress.stuck.is_some()), (SagaState::Running, is_stuck));
    }
    next(&mut saga, at(37), |_| true);
    assert_eq!((saga.progress.state, saga.progress.stuck), (SagaState::Compensated, None));
}

#[test]
fn a_saga_has_the_time_left_that_it_had_when_its_signal_was_sent() {
    let mut saga = started(&format!("deadline = '10s'\n{PAY}{}", call("ship", "")));
    assert!(saga.next(at(100), |_| true).calls.is_empty());
    pay(&mut saga, 4, 100);
    assert_eq!(next(&mut saga, at(100), |_| true).wake_at, Some(at(106)));
    assert_eq!(saga.progress.state, SagaState::Running);
}

#[test]
fn a_signal_that_came_early_and_is_never_used_is_reported() {
    for (settings, status, reason) in [
        ("", 402, "the saga was undone"),
        ("when = 'false'", 200, "its `when` is false"),
        ("timeout = '1970-01-01T00:00:01Z'", 200, "its time was over"),
    ] {
        let mut saga = started(&format!("{}{PAY}{settings}", call("reserve", "")));
        pay(&mut saga, 2, 2);
        answer_step(&mut saga, 0, status, 3);
        assert!(
            matches!(&saga.progress.unused_signals[..], [unused] if unused.reason.ends_with(reason)),
            "{reason}"
        );
    }
}

#[test]
fn an_upgrade_is_refused_unless_the_steps_so_far_fit() {
    let [a, b] = [call("a", ""), call("b", "")];
    let mut saga = started(&format!("{a}{b}{PAY}"));
    answer_step(&mut saga, 0, 200, 0);
    pay(&mut saga, 0, 0);
    for (text, cause) in [
        (format!("{b}{a}{PAY}"), "moved from position 1 to 2"),
        (format!("{a}{PAY}"), "`b` has begun, and it is gone"),
        (format!("{a}{}{PAY}", call("b", "for_each = '[1]'")), "another kind of step"),
        (format!("{a}{}{PAY}", b.replace("action = '${S}/b'", "action.topic = 'b'")), "another kind of step"),
        (
            format!("{}{b}{PAY}", a.replace("compensate = '${S}/undo'", "read_only = true")),
            "lost its `compensate`",
        ),
        (
            format!("{a}{}{PAY}{}", call("b", "after = ['c']"), call("c", "after = []")),
            "after `c`, which has not run",
        ),
        (format!("{a}{b}"), "the signal `paid` has come"),
        (format!("deadline = '1s'\n{a}{b}{PAY}"), "`deadline` has passed"),
    ] {
        assert!(upgrade(&mut saga, &text).is_err_and(|error| error.contains(cause)), "{cause}");
    }
    upgrade(&mut saga, &format!("{a}{b}{}{PAY}", call("added", ""))).unwrap();
    assert_eq!(answer_step(&mut saga, 1, 200, 2).calls[0].place, 2.into());
    answer_step(&mut saga, 2, 200, 2);
    assert_eq!(saga.progress.state, SagaState::Completed);
}

#[test]
fn the_refusal_of_a_changed_action_does_not_clear_the_doubt_of_the_old_one() {
    let text = call("a", "refusal_is_final = true");
    let mut saga = started(&text);
    answer_step(&mut saga, 0, 500, 0);
    upgrade(&mut saga, &text.replace("${S}/a", "${S}/other")).unwrap();
    assert_eq!(saga.next(at(1), |_| true).calls.len(), 1);
    assert_eq!(answer_step(&mut saga, 0, 422, 1).calls[0].phase, Phase::Compensate);
}

#[test]
fn a_signal_that_was_sent_in_time_counts_though_the_deadline_passed_before_its_step() {
    let mut saga = started(&format!("deadline = '7s'\n[[step]]\nname = 'rest'\nsleep = '2s'\n{PAY}"));
    saga.next(at(100), |_| true);
    assert_eq!(saga.expired_waits(at(100)).len(), 1);
    pay(&mut saga, 3, 100);
    next(&mut saga, at(100), |_| true);
    assert_eq!(saga.progress.state, SagaState::Completed);
}

#[test]
fn a_changed_call_gets_a_new_key_only_if_no_attempt_can_have_landed() {
    for (status, key) in [(404, "-action-1"), (500, "-action"), (409, "-action")] {
        let text = format!(
            "{}[[step]]\nname = 'b'\naction = '${{S}}/b'",
            "[[step]]\nname = 'a'\naction = '${S}/a'\npivot = true\n"
        );
        let mut saga = started(&text);
        answer_step(&mut saga, 0, 200, 0);
        answer_step(&mut saga, 1, status, 0);
        upgrade(&mut saga, &text.replace("${S}/b", "${S}/other")).unwrap();
        assert!(saga.idempotency_key(1.into(), Phase::Action).ends_with(key), "{status}");
    }
}

#[test]
fn a_refusal_does_not_clear_the_doubt_of_a_url_that_format_1_computed() {
    for (is_from_format_1, calls) in [(false, 0), (true, 1)] {
        let mut saga = started(&call("a", "refusal_is_final = true").replace("/a'", "/a?n={{ 19.90 }}'"));
        answer_step(&mut saga, 0, 500, 0);
        saga.progress.steps[0].action.are_exact = !is_from_format_1;
        assert_eq!(saga.next(at(60), |_| true).calls.len(), 1);
        assert_eq!(answer_step(&mut saga, 0, 422, 60).calls.len(), calls);
    }
}

#[test]
fn an_upgrade_makes_a_list_again_unless_an_item_has_been_called() {
    let text = |list: &str| {
        format!(
            "[[step]]\nname = 'a'\naction = '${{S}}/a'\npivot = true
             [[step]]\nname = 'b'\nfor_each = '{list}'\naction = '${{S}}/{{{{ item[0] }}}}'"
        )
    };
    let mut saga = started(&text("[1]"));
    assert!(answer_step(&mut saga, 0, 200, 0).calls.is_empty());
    upgrade(&mut saga, &text("[[1], [2]]")).unwrap();
    assert_eq!(saga.next(at(1), |_| true).calls.len(), 2);
    assert!(upgrade(&mut saga, &text("[[3]]")).unwrap_err().contains("`for_each` has changed"));
}

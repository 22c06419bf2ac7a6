//! Each rule of the machine, one call at a time.

use std::time::Duration;

use super::*;
use crate::environment::Environment;

fn step(name: &str, extra: &str) -> String {
    let compensate = if extra.contains("compensate") {
        String::new()
    } else {
        format!("compensate = '${{S}}/undo-{name}'")
    };
    format!("[[step]]\nname = '{name}'\naction = '${{S}}/{name}'\n{compensate}\n{extra}\n")
}

/// Steps `a`, `b` and `c`, with `extra` settings on `b`.
fn three_steps(extra: &str) -> String {
    step("a", "") + &step("b", extra) + &step("c", "")
}

const LOST: &str = "lost";
const NO_CONNECTION: &str = "no connection";
const CRASH: &str = "crash";

struct Played {
    saga: Saga,
    requests: Vec<Request>,
    was_stuck: bool,
}

impl Played {
    fn paths(&self) -> String {
        let paths: Vec<_> =
            self.requests.iter().map(|request| request.url.trim_start_matches("http://shop/")).collect();
        paths.join(" ")
    }

    fn assert(&self, state: SagaState, paths: &str) {
        assert_eq!((self.saga.progress.state, self.paths().as_str()), (state, paths));
    }
}

/// Gives the calls these answers in turn, and 200 to the rest. An answer is a status with an optional body.
fn play(text: &str, answers: &[&str]) -> Played {
    let environment = Environment::from_iter([("S", "http://shop"), ("KEY", "sk_\"live\"")]);
    let mut now = Timestamp::UNIX_EPOCH;
    let saga = begin(Arc::new(parse(text).unwrap()));
    let mut played = Played { saga, requests: Vec::new(), was_stuck: false };
    let mut answers = answers.iter().copied();
    loop {
        let saga = &mut played.saga;
        let mut permits = 0..1;
        let mut next = saga.next(now, |_| permits.next().is_some());
        let stored = serde_json::to_string(&saga.progress).unwrap();
        assert!(!stored.contains("live"), "a secret was stored: {stored}");
        played.was_stuck |= saga.progress.stuck.is_some();
        let Some(call) = next.calls.pop() else {
            let Some(time) = next.wake_at else { return played };
            now = time;
            continue;
        };
        played.requests.push(saga.request(&call, &environment, Timestamp::UNIX_EPOCH).unwrap());
        now += Duration::from_secs(1);
        let outcome = match answers.next().unwrap_or("200") {
            LOST => Outcome::Unanswered(LOST.into()),
            NO_CONNECTION => Outcome::NotSent(NO_CONNECTION.into()),
            CRASH => {
                saga.progress = serde_json::from_str(&stored).unwrap();
                saga.resume(&environment, now);
                continue;
            }
            text => {
                let (status, body) = text.split_at(3);
                answer(status.parse().unwrap(), body)
            }
        };
        saga.record(call.place, &outcome, &environment, now);
    }
}

#[test]
fn a_refusal_undoes_the_earlier_steps_in_reverse() {
    play(&three_steps(""), &[]).assert(SagaState::Completed, "a b c");
    play(&three_steps(""), &["200", "200", "422"]).assert(SagaState::Compensated, "a b c undo-b undo-a");
}

#[test]
fn an_empty_output_is_still_there_when_the_compensation_is_retried() {
    let saga = three_steps("compensate = '${S}/undo-{{ steps.b == null }}'");
    play(&saga, &["200", "204", "422", "503"])
        .assert(SagaState::Compensated, "a b c undo-true undo-true undo-a");
}

#[test]
fn a_gateways_page_that_refused_when_cannot_read_is_retried() {
    let saga = "[[step]]\nname = 'a'\npivot = true\naction = { url = '${S}/a', refused_when = 'response.body.declined' }";
    play(saga, &["404<html>", r#"200{"declined": false}"#]).assert(SagaState::Completed, "a a");
}

#[test]
fn doubt_about_a_read_only_step_never_halts_the_saga() {
    play(&three_steps("read_only = true\nretry.within = '1s'"), &["200", "503"])
        .assert(SagaState::Compensated, "a b undo-b undo-a");
}

#[test]
fn conflict_is_retried_with_the_same_key() {
    let played = play(&three_steps(""), &["200", "409", "200", "402"]);
    played.assert(SagaState::Compensated, "a b b c undo-b undo-a");
    let header =
        |index: usize, name: &str| &played.requests[index].headers.iter().find(|(n, _)| n == name).unwrap().1;
    assert_eq!(header(1, "idempotency-key"), header(2, "idempotency-key"));
    assert_ne!(header(1, "idempotency-key"), header(4, "idempotency-key"));
    assert_eq!(header(1, "saga-step-id"), header(4, "saga-step-id"));
    assert_ne!(header(0, "saga-step-id"), header(1, "saga-step-id"));
    assert_eq!(header(0, "saga-id"), "pedido%20n%C2%BA%201");
}

#[test]
fn a_step_in_doubt_is_undone_and_one_never_reached_is_not() {
    let text = three_steps("retry = { attempts = 2 }");
    for unknown in [LOST, CRASH, "500"] {
        play(&text, &["200", unknown, NO_CONNECTION]).assert(SagaState::Compensated, "a b b undo-b undo-a");
    }
    play(&text, &["200", NO_CONNECTION, NO_CONNECTION]).assert(SagaState::Compensated, "a b b undo-a");
}

#[test]
fn only_a_final_refusal_clears_doubt() {
    let answers = ["200", LOST, "422"];
    play(&three_steps(""), &answers).assert(SagaState::Compensated, "a b b undo-b undo-a");
    play(&three_steps("refusal_is_final = true"), &answers).assert(SagaState::Compensated, "a b b undo-a");
}

#[test]
fn a_failing_compensation_is_stuck_until_it_succeeds() {
    let played = play(&three_steps("retry = { attempts = 2 }"), &["200", "200", "422", "500", "422", "500"]);
    played.assert(SagaState::Compensated, "a b c undo-b undo-b undo-b undo-b undo-a");
    assert!(played.was_stuck && played.saga.progress.stuck.is_none());
}

#[test]
fn a_compensation_that_needs_its_output_first_repeats_the_action() {
    let text = three_steps(
        "retry = { attempts = 1 }\nrefusal_is_final = true\ncompensate = '${S}/refund/{{ steps.b.id }}'",
    );
    play(&text, &["200", LOST, LOST, r#"200{"id": 7}"#])
        .assert(SagaState::Compensated, "a b b b refund/7 undo-a");
    play(&text, &["200", LOST, "402"]).assert(SagaState::Compensated, "a b b undo-a");
    let played = play(&text, &["200", "200", "422"]);
    played.assert(SagaState::Compensating, "a b c");
    assert!(played.saga.progress.stuck.unwrap().contains("cannot be undone"));
}

#[test]
fn when_skips_a_step_and_a_failing_expression_undoes() {
    play(&three_steps("when = 'input.cents > 999'"), &["200", "422"])
        .assert(SagaState::Compensated, "a c undo-a");
    let played = play(&three_steps("when = 'input.euros > 0'"), &[]);
    played.assert(SagaState::Compensated, "a undo-a");
    assert!(played.saga.progress.steps[1].error.as_ref().unwrap().contains("No such key: euros"));
}

#[test]
fn past_the_pivot_it_only_goes_forward() {
    let text = "deadline = '2s'\n".to_owned() + &three_steps("pivot = true\nretry = { attempts = 1 }");
    play(&text, &["200", "422"]).assert(SagaState::Compensated, "a b undo-a");
    for answers in [["200", LOST, "422"], ["200", NO_CONNECTION, "500"]] {
        let played = play(&text, &answers);
        played.assert(SagaState::Completed, "a b b b c");
        assert!(played.was_stuck && played.saga.progress.stuck.is_none());
    }
    play(&text, &["200", "200", "422"]).assert(SagaState::Completed, "a b c c");
}

#[test]
fn a_deadline_waits_for_the_attempt_and_never_interrupts_undoing() {
    let text = "deadline = '1500ms'\n".to_owned() + &three_steps("");
    play(&text, &["200", "200", "500"]).assert(SagaState::Compensated, "a b undo-b undo-b undo-a");
}

#[test]
fn past_within_no_more_calls_are_made() {
    let played = play(&three_steps("retry = { within = '2s' }"), &["200", LOST, LOST]);
    played.assert(SagaState::Running, "a b b");
    assert!(played.saga.progress.stuck.unwrap().contains("`retry.within` has passed"));
}

const CHARGE: &str = r#"
[[step]]
name = "charge"
compensate = "${S}/refund"
[step.action]
url = "${S}/charges"
form = "{'amount': input.cents, 'meta': {'key': '${KEY}'}}"
done_when = "response.body.status == 'succeeded'"
refused_when = "response.body.status == 'declined'"
"#;

#[test]
fn the_body_of_an_answer_can_decide() {
    let played = play(
        CHARGE,
        &[r#"200{"status": "pending"}"#, "502<html>sk_\"live\"", r#"200{"status": "succeeded"}"#],
    );
    played.assert(SagaState::Completed, "charges charges charges");
    assert_eq!(played.requests[2].body, "amount=250&meta%5Bkey%5D=sk_%22live%22");
    play(CHARGE, &[r#"200{"status": "declined"}"#]).assert(SagaState::Compensated, "charges");
    let played = play(CHARGE, &["200{}"]);
    played.assert(SagaState::Running, "charges");
    assert!(played.saga.progress.is_halted() && played.saga.progress.steps[0].doubt);
}

#[test]
fn an_echo_of_an_encoded_secret_is_not_stored() {
    let played = play(CHARGE, &[r#"400 key=sk_%22live%22 or sk_\"live\" is wrong"#]);
    assert!(played.saga.progress.cause.unwrap().ends_with("key=${KEY} or ${KEY} is wrong"));
}

#[test]
fn a_halted_saga_shows_that_its_deadline_has_passed() {
    let mut played = play(&format!("deadline = '1h'\n{CHARGE}"), &["200{}"]);
    played.assert(SagaState::Compensating, "charges");
    assert!(played.saga.progress.is_halted());
    played.send(Content::Abort).unwrap();
    assert_eq!(played.next_paths(), ["/refund"]);
}

#[test]
fn each_mistake_in_a_file_is_named_at_its_line() {
    let cases = [
        (
            "[[step]]\nname = 'a'\naction = 'http://x'".to_owned(),
            "order.toml:2: the step `a` cannot be undone",
        ),
        (String::new(), "a saga has 1 to 100 steps"),
        (step("a", "") + &step("a", ""), ":7: two steps have this name"),
        (step("a", "when = 'steps.a.ok'"), "`steps.a` names no step"),
        (step("a", "when = \"steps['z'].ok\""), "`steps.z` names no step"),
        ("[[step]]\nname = 'a'\npivot = true\n[step.action]\nurl = 'http://x'\ndone_when = 'response.bdy.ok'".into(), ":6: `response` has no `bdy`"),
        (step("a", "secret = 'literal'"), "must be a variable"),
        (step("a", "when = 'inptu.ok'"), "names `inptu`"),
        (step("a", "when = 'inptu.size() > 0'"), "names `inptu`"),
        (step("a", "when = 'len(input.lines) > 0'"), "no function `len`"),
        (step("a", "when = 'input.name.upper() == input.name'"), "no function `upper`"),
        (step("a-b", "") + &step("c", "when = 'steps.a-b.ok'"), "write `steps['a-b']`"),
        (step("a", "compensate = 'http://x/{input.id}'"), "takes two braces"),
        (step("a", "compensate = { url = 'http://x', body = \"'{{ input.id }}'\" }"), "takes no `{{ }}`"),
        (step("a", "done_when = 'true'"), "goes in the table of the `action`"),
        (step("a", "after = ['b']") + &step("b", ""), ":2: `after` makes a cycle, of: a, b"),
        (step("a", "") + &step("b", "after = ['aa']"), "did you mean `a`?"),
        (step("a", "") + &step("b", "after = []\nwhen = 'steps.a.ok'"), "`steps.a` names no step"),
        (step("a", "") + &step("b", "after = []\npivot = true"), "`a` runs beside the pivot"),
        (step("a", "for_each = 'input.lines'\npivot = true"), "takes no `for_each`"),
        (step("a", "compensate = 'http://x/{{ item }}'"), "names `item`"),
        (step("a", "sleep = '1s'"), "exactly one of"),
        (step("a", "compensate = { topic = 't', headers.Key = '${KEY}' }"), "stored in the outbox"),
        (step("a", "compensate = { topic = 't', callback = '1s' }"), "needs a `url`"),
        (format!("output = 'steps.b'\n{}", step("a", "")), ":1: `steps.b` names no step"),
        ("[[step]]\nname = 'a'\nsleep = 'soon'".into(), ":3: `soon` is not a duration"),
        ("[[step]]\nname = 'a'\nsleep = '1s'\npivot = true".into(), ":4: this key is for a step with an `action`"),
        ("step = [{ name = 'a', signal = 'go' }, { name = 'b', signal = 'go' }]".into(), "two steps wait for this signal"),
        (step("a", "when = '1 +'"), ":5: invalid expression"),
        (
            step("a", "compensate = { url = 'http://x', metod = 'PUT' }"),
            ":5: unknown key `metod`; did you mean `method`?",
        ),
        (
            step("a", "compensate = { url = 'http://x', headers = { Saga-Id = 'x' } }"),
            "sets the header `Saga-Id` itself",
        ),
    ];
    for (text, expected) in cases {
        let problem = parse(&text).unwrap_err();
        assert!(problem.contains(expected), "{problem}");
    }
    for valid in [
        "input.lines.all(line, type(line.n) == int && line.sku.startsWith('a'))",
        "size(input) == input.size() && int(string(1)) in [1] ? !has(input.a) : -1 < 0",
        "optional.of(input).hasValue() && timestamp(input.at).getHours() > 0 && input.a.matches('b')",
    ] {
        parse(&step("a", &format!("when = \"{valid}\""))).unwrap();
    }
}

impl Played {
    fn send(&mut self, content: Content) -> Result<(), Unfit> {
        let mail = mail(content, Timestamp::UNIX_EPOCH);
        self.saga.clone().check(&mail)?;
        self.saga.deliver(mail, &Environment::default(), Timestamp::UNIX_EPOCH);
        Ok(())
    }

    fn resolve(
        &mut self,
        step: Option<&str>,
        resolution: Resolution,
        output: Option<&str>,
    ) -> Result<(), Unfit> {
        self.send(
            Content::resolve(step.map(str::to_owned), resolution, output.map(str::as_bytes), false).unwrap(),
        )
    }

    fn next_command(&mut self) -> Option<Outgoing> {
        self.saga.next(Timestamp::UNIX_EPOCH, |_| true).commands.pop()
    }

    fn next_paths(&mut self) -> Vec<String> {
        let calls = self.saga.next(Timestamp::UNIX_EPOCH, |_| true).calls;
        calls.iter().map(|call| call.address.fill(|_| Ok(String::new())).unwrap()).collect()
    }
}

#[test]
fn each_item_is_undone_with_its_own_output() {
    let text = three_steps("for_each = '[5, 6, 7]'\ncompensate = '${S}/undo/{{ item }}/{{ steps.b.id }}'");
    let played = play(&text, &["200", r#"200{"id": "x"}"#, r#"200{"id": "y"}"#, "422"]);
    played.assert(SagaState::Compensated, "a b b b undo/5/x undo/6/y undo-a");
    assert_eq!(played.requests[2].body, "6");
    let played = play(
        &format!("output = 'steps.b.map(b, b.id)'\n{text}"),
        &["200", "200{\"id\": 1}", "200{\"id\": 2}", "200{\"id\": 3}"],
    );
    assert_eq!(played.saga.progress.output.unwrap().get(), "[1,2,3]");
    let played = play(&three_steps("for_each = 'input.cents'"), &[]);
    assert!(played.saga.progress.cause.unwrap().contains("not a list"));
}

#[test]
fn an_operator_supplies_the_output_that_an_expression_lacked() {
    let mut played =
        play(&three_steps("compensate = '${S}/refund/{{ steps.b.id }}'"), &["200", "200", "422"]);
    assert!(matches!(played.resolve(Some("b"), Resolution::Refused, None), Err(Unfit::Late(_))));
    played.resolve(Some("b"), Resolution::Done, Some(r#"{"id": 7}"#)).unwrap();
    assert_eq!((played.next_paths(), &played.saga.progress.stuck), (vec!["/refund/7".into()], &None));

    let mut played = play(&format!("output = 'steps.a.id'\n{}", step("a", "")), &[]);
    assert!(played.saga.progress.stuck.as_ref().unwrap().starts_with("`output`"));
    played.resolve(None, Resolution::Done, Some("7")).unwrap();
    assert!(played.next_paths().is_empty());
    assert_eq!(
        (played.saga.progress.state, played.saga.progress.output.unwrap().get()),
        (SagaState::Completed, "7")
    );
}

#[test]
fn a_retry_lifts_within_and_an_abort_is_refused_past_the_pivot() {
    let mut played = play(&three_steps("pivot = true\nretry.within = '2s'"), &["200", LOST, LOST]);
    assert!(played.send(Content::Abort).unwrap_err().to_string().contains("past its pivot"));
    assert!(played.next_paths().is_empty());
    played.send(Content::Retry).unwrap();
    assert_eq!(played.next_paths(), ["/b"]);
}

/// One step that sends commands. Returns it with the first on its way.
fn commanding(extra: &str) -> (Played, Outgoing) {
    let text = format!(
        "[[step]]\nname = 'a'\naction = {{ topic = 't', key = '{{{{ input.cents }}}}' }}\ncompensate.topic = 't'\n{extra}"
    );
    let mut played =
        Played { saga: begin(parse(&text).unwrap().into()), requests: Vec::new(), was_stuck: false };
    let command = played.next_command().unwrap();
    (played, command)
}

#[test]
fn a_refused_command_is_undone_under_its_key_unless_the_refusal_is_final() {
    for (extra, key) in [("", Some("250")), ("refusal_is_final = true", None)] {
        let (mut played, command) = commanding(extra);
        played.send(reply(&command.id, 422, "")).unwrap();
        assert_eq!(played.next_command().map(|undo| undo.key).as_deref(), key);
    }
}

#[test]
fn a_retry_on_the_last_attempt_asks_again() {
    let (mut played, command) = commanding("retry.attempts = 1");
    played.send(Content::Retry).unwrap();
    assert_eq!(played.next_command().unwrap().id, command.id);
}

#[test]
fn a_step_that_was_done_cannot_be_resolved_as_refused_while_it_is_undone() {
    let (mut played, command) = commanding("[[step]]\nname = 'b'\nsleep = '1h'");
    played.send(reply(&command.id, 200, "")).unwrap();
    played.send(Content::Abort).unwrap();
    played.next_command().unwrap();
    let unfit = played.resolve(Some("a"), Resolution::Refused, None).unwrap_err();
    assert!(unfit.to_string().contains("known to have taken effect"));
}

#[test]
fn a_diagram_shows_the_graph_and_keeps_markup_as_text() {
    let text = step("a", "when = 'input.a < \"<b>\"'")
        + &step("b", "after = []")
        + &step("c", "after = ['a', 'b']\npivot = true");
    let diagram = parse(&text).unwrap().diagram(None);
    for line in ["start --> s1", "s0 --> s2", "s1 --> s2", "s2{{\"c<br>pivot\"}}", "s2 --> finish"] {
        assert!(diagram.contains(line), "{diagram}");
    }
    assert!(!diagram.contains("<b>") && !diagram.contains("s0 --> s1"), "{diagram}");
}

#[test]
fn a_null_item_is_still_null_after_a_crash() {
    let saga = "[[step]]\nname = 'a'\nfor_each = '[1, null]'\naction = '${S}/a-{{ item == null }}'
        compensate = '${S}/undo-{{ item == null }}'\n";
    let played = play(&(saga.to_owned() + &step("b", "")), &["200", CRASH, "200", "422"]);
    played.assert(SagaState::Compensated, "a-false a-true a-true b undo-false undo-true");
}

#[test]
fn an_input_that_expressions_cannot_read_is_undone_before_any_call() {
    let mut saga = begin(Arc::new(parse(&three_steps("")).unwrap()));
    saga.run.input = serde_json::value::RawValue::from_string(r#"["\ud800"]"#.into()).unwrap().into();
    saga.progress = Progress::default();
    saga.resume(&Environment::default(), Timestamp::UNIX_EPOCH);
    assert!(saga.next(Timestamp::UNIX_EPOCH, |_| true).calls.is_empty());
    assert_eq!(saga.progress.state, SagaState::Compensated);
    assert!(saga.progress.cause.unwrap().starts_with("the input is not JSON"));
}

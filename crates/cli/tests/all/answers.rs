//! Answers that are compressed, in another charset, or cannot be kept.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use crate::{sagas::*, support::*};

on_every_database!(
    an_answer_is_read_as_it_is_declared,
    an_answer_that_is_not_kept_is_named_where_it_is_needed
);

const ANSWER: &str = r#"{"id": "ação"}"#;
const JSON: (&str, &str) = ("content-type", "application/json");
const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn latin_1(text: &str) -> Vec<u8> {
    text.chars().map(|character| character as u8).collect()
}

type Encoded = (Vec<(&'static str, &'static str)>, Vec<u8>);

/// The saga's id is the index of its answer.
fn answering(answers: Vec<Encoded>) -> Endpoint {
    Endpoint::new(move |call| {
        let (headers, body) = answers[call.header("saga-id").parse::<usize>().unwrap()].clone();
        if call.path == "/charge" { Reply::Bytes(headers, body) } else { Reply::OK }
    })
}

fn saga(charge: &str, ship: &str) -> String {
    format!(
        "[[step]]\nname = 'charge'\npivot = true\naction = {{ url = '${{SHOP}}/charge'{charge} }}
         [[step]]\nname = 'ship'\naction = {{ url = '${{SHOP}}/ship', body = '{ship}' }}"
    )
}

async fn an_answer_is_read_as_it_is_declared(database: Database) {
    let utf_16 = Vec::from_iter(format!("\u{feff}{ANSWER}").encode_utf16().flat_map(u16::to_le_bytes));
    let answers = vec![
        (vec![JSON, GZIP], gzip(ANSWER.as_bytes())),
        (vec![JSON], format!("\u{feff}{ANSWER}").into()),
        (vec![("content-type", "application/json; charset=ISO-8859-1")], latin_1(ANSWER)),
        (vec![("content-type", "text/plain;charset=\"windows-1252\""), GZIP], gzip(&latin_1(ANSWER))),
        (vec![], utf_16),
    ];
    let endpoint = answering(answers.clone());
    let (project, _) =
        shop(database, &endpoint, &saga(", done_when = 'has(response.body.id)'", "steps.charge.id")).await;
    project.write("sagas/later.toml", saga(", callback = '1h'", "steps.charge.id"));
    let node = project.start().await;
    for (id, (headers, body)) in answers.into_iter().enumerate() {
        assert_eq!(
            node.put(&format!("order/{id}?wait=30s"), "{}").await.json()["state"],
            "completed",
            "{id}"
        );
        node.put(&format!("later/{id}"), "{}").await;
        let key =
            endpoint.wait_for_calls(4 * id + 3).await.pop().unwrap().header("idempotency-key").to_owned();
        assert_eq!(
            request("POST", &format!("{}/v1/replies/{key}", node.url), &headers, body).await.status,
            202
        );
        let calls = endpoint.wait_for_calls(4 * id + 4).await;
        assert_eq!([&calls[4 * id + 1].body, &calls[4 * id + 3].body], ["\"ação\""; 2], "{id}");
    }
}

async fn an_answer_that_is_not_kept_is_named_where_it_is_needed(database: Database) {
    let lost = [
        ((vec![JSON, GZIP], ANSWER.into()), "is not valid gzip"),
        ((vec![JSON, GZIP], gzip(&vec![b' '; 20 << 20])), "is over the limit of 1048576 bytes"),
        ((vec![JSON], latin_1(ANSWER)), "is not valid UTF-8"),
        ((vec![JSON], r#"{"id": NaN}"#.into()), "is not valid JSON"),
    ];
    let plain = ((vec![], "OK".into()), "is not JSON");
    let endpoint = answering(lost.iter().chain([&plain]).map(|(answer, _)| answer.clone()).collect());
    let (project, _) = shop(database, &endpoint, &saga("", "steps.charge.id")).await;
    project.write("sagas/whole.toml", saga("", "[steps.charge]"));
    let node = project.start().await;
    for (id, (_, cause)) in lost.iter().chain([&plain]).enumerate() {
        node.put(&format!("order/{id}"), "{}").await;
        let saga = node.wait_for(&id.to_string(), "/stuck", true).await;
        assert_has(&saga["stuck_reason"], &format!("in the step `charge` the answer {cause}"));
        assert_has(&node.get(&format!("/v1/sagas/order/{id}/history")).await.json()[0]["detail"], cause);
    }
    node.put("whole/0", "{}").await;
    eventually("it is stuck", async || node.get("/v1/sagas/whole/0").await.json()["stuck"] == true).await;
    assert!(endpoint.paths().iter().all(|path| path == "/charge"));
    assert_eq!(node.put("whole/4?wait=60s", "{}").await.json()["state"], "completed");
}

//! What a node can and cannot make the operator record.

use pbs_syntax::{Duration, Usage};

use super::*;
use crate::state::Secret;

fn operator(secret: u64) -> State {
    State::new(
        "kube-pbs".into(),
        1,
        1,
        Secret(secret.to_string()),
        Timestamp::from_second(900).unwrap(),
    )
}

fn entry(ended_at: i64) -> Entry {
    let run = RunId { job: Uuid::from_u128(7), attempt: 2 };
    let started_at = Timestamp::from_second(100).ok();
    let head = Some(Box::new(Head { owner: "ann".into(), started_at, ..Head::default() }));
    let sealed = operator(1).seal(&Statement::Ticket { run, node: "n1".into(), position: 0, head });
    let outcome = Outcome {
        exit_status: Some(3),
        usage: Usage { cput: Duration(40), ..Usage::default() },
        ended_at: Some(ended_at),
        ..Outcome::new(Cause::Exited, "")
    };
    Entry { sealed: sealed.unwrap(), outcome: Some(outcome) }
}

#[test]
fn a_ticket_serves_only_its_node_and_only_as_it_was_written() {
    let facts = operator(1).read_entry(&"n1".into(), entry(200)).unwrap().remove(0);
    let Attempt { head, close, .. } = facts.attempt.unwrap();
    assert_eq!((&*head.owner, close.reason), ("ann", Reason::NonZeroExit));
    assert_eq!((facts.shares[0].attempt, facts.shares[0].used.cpu_time), (2, 40));

    assert!(operator(1).read_entry(&"n2".into(), entry(200)).is_err());
    assert!(operator(2).read_entry(&"n1".into(), entry(200)).is_err());
    let mut changed = entry(200);
    changed.sealed.text = changed.sealed.text.replace("ann", "bob");
    assert!(operator(1).read_entry(&"n1".into(), changed).is_err());
}

#[test]
fn an_end_lies_between_the_start_and_now_whatever_the_nodes_clock_says() {
    for (said, recorded) in [(200, 200), (5, 100), (5000, 900), (i64::MAX, 900)] {
        let facts = operator(1).read_entry(&"n1".into(), entry(said)).unwrap().remove(0);
        assert_eq!(facts.attempt.unwrap().close.ended_at.as_second(), recorded);
    }
}

//! Connecting, plain calls, refusals and fallbacks, while the provider is in trouble.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::FutureExt;

use super::rig::*;
use crate::model::limits::CLIENT_BACKLOG_MAX;
use crate::model::{Error, ErrorKind, Event, Handle, Reply, Result};
use crate::provider::Capabilities;
use crate::{Fallback, Permit};

fn no_leader() -> Option<Error> {
    Some(Error::unavailable("no leader"))
}

#[tokio::test]
async fn a_lazy_client_opens_no_session_until_it_needs_one() {
    let rig = Rig::new();
    rig.run_to(5000).await;
    assert!(rig.client.check("a", 1).await.unwrap());
    rig.run_to(10_000).await;
    assert_eq!(rig.sent().await, NOTHING);
}

#[tokio::test]
async fn connect_waits_out_an_election_but_not_for_a_server_that_is_not_there() {
    let rig = Rig::new();
    rig.set_failure(no_leader());
    let mut connect = start(rig.builder().connect()).await;
    assert!(poll(&mut connect).is_none());
    rig.set_failure(None);
    rig.run_to(10).await;
    poll(&mut connect).unwrap().unwrap();

    rig.set_failure(Some(Error::unavailable("connection refused")));
    *rig.script.is_listening.lock() = false;
    assert_eq!(rig.builder().connect().await.unwrap_err().to_string(), "connection refused");
    rig.builder().fallback(Fallback::Closed).connect().await.unwrap();
}

#[tokio::test]
async fn a_refused_session_fails_even_an_acquire_that_would_wait_for_ever() {
    let rig = Rig::new();
    rig.set_failure(Some(Error::new(ErrorKind::Denied, "no")));
    assert_eq!(rig.client.lock("a").wait_forever().await.unwrap_err().kind(), ErrorKind::Denied);
}

#[tokio::test]
async fn a_question_is_asked_again_until_its_limit() {
    let rig = Rig::new();
    let check = || {
        let client = rig.client.clone();
        start(async move { client.check("a", 1).await })
    };
    rig.set_failure(no_leader());
    let mut outlasted = check().await;
    rig.run_to(4999).await;
    assert!(poll(&mut outlasted).is_none());
    let mut answered = check().await;
    rig.run_to(5000).await;
    assert_eq!(error_of(&mut outlasted).to_string(), "no leader");
    rig.set_failure(None);
    rig.run_to(5010).await;
    assert_eq!(poll(&mut answered), Some(Ok(true)));
}

#[tokio::test]
async fn a_write_that_was_never_sent_is_unavailable_and_stays_unsent() {
    let rig = Rig::new();
    rig.set_failure(no_leader());
    let mut write = start(rig.client.stock().add([("a", 1)])).await;
    rig.run_to(5000).await;
    assert_eq!(error_of(&mut write), no_leader().unwrap());
    rig.set_failure(None);
    rig.run_to(6000).await;
    assert_eq!(rig.requests().await, NOTHING);
}

#[tokio::test]
async fn a_write_whose_answer_never_comes_has_an_unknown_outcome_and_is_not_repeated() {
    let rig = Rig::new();
    let mut slow = start(rig.client.stock().add([("a", 1)])).await;
    rig.run_to(5000).await;
    assert_eq!(error_of(&mut slow).kind(), ErrorKind::OutcomeUnknown);
    let mut cut_off = start(rig.client.stock().add([("a", 1)])).await;
    rig.tell(Event::SessionEnded).await;
    assert_eq!(error_of(&mut cut_off).kind(), ErrorKind::OutcomeUnknown);
    rig.run_to(6000).await;
    assert_eq!(rig.requests().await, ["A1 write", "A2 write", "A close"]);
}

#[tokio::test]
async fn past_the_backlog_new_calls_are_refused_but_releases_are_sent() {
    let rig = Rig::new();
    let guard = rig.hold(1, rig.client.lock("held")).await;
    let mut backlog: Vec<_> =
        (0..CLIENT_BACKLOG_MAX).map(|_| rig.client.lock("a").into_future()).collect();
    assert!(backlog.iter_mut().all(|acquire| acquire.now_or_never().is_none()));
    let mut refused = start(rig.client.lock("one more")).await;
    assert_eq!(error_of(&mut refused).kind(), ErrorKind::Overloaded);
    let mut release = start(guard.release()).await;
    rig.reply(CLIENT_BACKLOG_MAX as u64 + 2, Reply::Done).await;
    assert_eq!(poll(&mut release), Some(Ok(())));
}

#[tokio::test]
async fn a_client_that_is_turned_away_refuses_new_calls_itself_for_a_while() {
    let rig = Rig::new();
    let guard = rig.hold(1, rig.client.lock("held")).await;
    let lock = || rig.client.lock("a").wait_forever();
    let mut backlog: Vec<_> = (0..1000).map(|_| lock().into_future()).collect();
    assert!(backlog.iter_mut().all(|acquire| acquire.now_or_never().is_none()));
    settle().await;
    let full = Error::new(ErrorKind::Overloaded, "one key has all the waiters that it can");
    rig.tell(Event::Reply(2, Err(full))).await;
    let mut sent = start(lock()).await;
    assert!(poll(&mut sent).is_none());

    rig.tell(Event::Reply(3, Err(Error::shed()))).await;
    assert_eq!(error_of(&mut start(lock()).await).kind(), ErrorKind::Overloaded);
    let mut release = start(guard.release()).await;
    rig.reply(1003, Reply::Done).await;
    assert_eq!(poll(&mut release), Some(Ok(())));

    for (millis, is_refused) in [(2900, true), (3000, false)] {
        rig.run_to(millis).await;
        rig.reply(millis / 100, Reply::Waiting(blocker(0))).await;
        assert_eq!(poll(&mut start(lock()).await).is_some(), is_refused);
    }
}

#[tokio::test]
async fn a_client_that_was_turned_away_sends_again_once_the_provider_falls_silent() {
    let rig = Rig::new();
    let lock = || rig.client.lock("a").wait_forever();
    let mut backlog: Vec<_> = (0..1000).map(|_| lock().into_future()).collect();
    assert!(backlog.iter_mut().all(|acquire| acquire.now_or_never().is_none()));
    settle().await;
    rig.tell(Event::Reply(1, Err(Error::shed()))).await;
    for (millis, is_refused) in [(299, true), (300, false)] {
        rig.run_to(millis).await;
        assert_eq!(poll(&mut start(lock()).await).is_some(), is_refused);
    }
}

#[tokio::test]
async fn what_a_provider_cannot_do_is_refused_before_anything_is_sent() {
    let bare = Capabilities {
        shared: false,
        multi_key: false,
        semaphores: false,
        detached: false,
        minimum_hold: false,
        stock: false,
        revoke: false,
        operator_limits: false,
        ..Capabilities::all("bare")
    };
    let rig = Rig::with(bare, |builder| builder);
    let (client, guard) = (&rig.client, rig.hold(1, rig.client.lock("a")).await);
    let refusals = [
        client.lock("a").shared().await.unwrap_err(),
        client.lock_all(["a", "b"]).await.unwrap_err(),
        client.lock("a").hold_at_least(ms(1)).await.unwrap_err(),
        client.lock("a").lease(ms(1)).detached().await.unwrap_err(),
        client.release(Handle::random()).await.unwrap_err(),
        client.semaphore("a", 1).await.unwrap_err(),
        client.semaphore_info("a").await.unwrap_err(),
        client.unset_semaphore("a").await.unwrap_err(),
        client.stock().add([("a", 1)]).id("once").await.unwrap_err(),
        client.stock().get("a").await.unwrap_err(),
        client.revoke("a").await.unwrap_err(),
        guard.downgrade().await.unwrap_err(),
    ];
    assert!(refusals.iter().all(|error| error.kind() == ErrorKind::Unsupported), "{refusals:?}");
    assert_eq!(refusals[0].to_string(), "the bare provider does not support shared locks");
    assert_eq!(rig.sent().await, ["A1 acquire a"]);
}

fn with_fallback(fallback: Fallback) -> (Rig, Arc<AtomicU32>) {
    let reports = Arc::new(AtomicU32::new(0));
    let count = reports.clone();
    let rig = Rig::with(Capabilities::all("scripted"), |builder| {
        builder.fallback(fallback).on_fallback(move |_| _ = count.fetch_add(1, SeqCst))
    });
    (rig, reports)
}

/// The first permit of an outage that has lasted since the start.
async fn first_permit(rig: &Rig) -> Result<Permit> {
    rig.set_failure(no_leader());
    let mut first = start(rig.client.semaphore("gpu", 9).tenant("acme", 4)).await;
    rig.run_to(299).await;
    assert!(poll(&mut first).is_none());
    rig.run_to(300).await;
    first.await
}

#[tokio::test]
async fn a_local_fallback_admits_its_share_and_goes_back_by_itself() {
    let (rig, _) = with_fallback(Fallback::Local { replicas: 3 });
    let first = first_permit(&rig).await.unwrap();
    assert_eq!((first.is_degraded(), first.token(), first.capacity()), (true, None, 3));
    let permit = |tenant| rig.client.semaphore("gpu", 9).tenant(tenant, 4).wait(ms(0));
    assert_eq!(permit("acme").await.unwrap_err().kind(), ErrorKind::TenantQuota);
    let _others = (permit("b").await.unwrap(), permit("c").await.unwrap());
    assert_eq!(permit("d").await.unwrap_err().kind(), ErrorKind::CapacityFull);
    first.release().await.unwrap();
    assert!(permit("d").await.unwrap().is_degraded());

    rig.set_failure(None);
    rig.run_to(600).await;
    let mut real = start(permit("e")).await;
    rig.reply(1, Reply::Held(grant(7))).await;
    assert_eq!(poll(&mut real).unwrap().unwrap().token(), Some(7));
}

#[tokio::test]
async fn an_open_fallback_admits_everyone_and_reports_once_in_ten_seconds() {
    let (rig, reports) = with_fallback(Fallback::Open);
    let mut permits = vec![first_permit(&rig).await.unwrap()];
    for _ in 0..20 {
        permits.push(rig.client.semaphore("gpu", 9).tenant("acme", 4).await.unwrap());
    }
    assert!(permits.iter().all(|permit| permit.is_degraded() && permit.capacity() == 9));
    assert_eq!(reports.load(SeqCst), 1);
    for millis in [5000, 10_300] {
        rig.run_to(millis).await;
    }
    assert!(rig.client.semaphore("gpu", 9).await.unwrap().is_held());
    assert_eq!(reports.load(SeqCst), 2);
}

#[tokio::test]
async fn a_closed_fallback_refuses_quickly_and_locks_never_fall_back() {
    let (rig, _) = with_fallback(Fallback::Closed);
    assert_eq!(first_permit(&rig).await.unwrap_err().kind(), ErrorKind::Unavailable);
    let at_once = rig.client.semaphore("gpu", 9).into_future().now_or_never();
    assert_eq!(at_once.unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(poll(&mut start(rig.client.lock("a")).await).is_none());
}

#[tokio::test]
async fn there_is_no_fallback_from_a_provider_that_is_busy_or_says_no() {
    let (rig, reports) = with_fallback(Fallback::Open);
    let mut permit = start(rig.client.semaphore("gpu", 1)).await;
    rig.run_to(200).await;
    let _guard = rig.hold(2, rig.client.lock("a")).await;
    rig.run_to(400).await;
    rig.tell(Event::Reply(1, Err(Error::new(ErrorKind::CapacityFull, "full")))).await;
    assert_eq!(error_of(&mut permit).kind(), ErrorKind::CapacityFull);
    assert_eq!(reports.load(SeqCst), 0);
}

#[tokio::test]
async fn a_permit_that_falls_back_from_a_silent_session_is_given_up_there() {
    let (rig, _) = with_fallback(Fallback::Open);
    let permit = start(rig.client.semaphore("gpu", 1)).await;
    rig.run_to(300).await;
    assert!(permit.await.unwrap().is_degraded());
    assert_eq!(rig.sent().await, ["A1 acquire semaphore gpu", "A2 cancel 1"]);
}

//! `tenure run` and its keeper, on real processes.

use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::ptr::null_mut;

use rustix::process::{Signal, ioctl_tiocsctty, setsid};

use crate::cli_shell::{Running, Shell, is_running};
use crate::support::wait_for;

/// A command that is hard to end. It notes TERM and carries on, and so does a daemon that it leaves
/// in another session, with no parent.
const STUBBORN: &str = r#"
trap 'echo TERM > term' TERM
(setsid sh -c 'trap "" TERM; echo $$ > daemon; exec sleep 120' &)
echo $PPID > keeper
echo $$ > main
for i in $(seq 120); do sleep 1 & wait; done
"#;

/// Fails if `STUBBORN` still exists at the moment when this is granted the lock.
const SUCCESSOR: &str =
    "exec tenure run k -- sh -c 'test ! -e /proc/$(cat main) -a ! -e /proc/$(cat daemon)'";

/// Starts `STUBBORN` under the lock, and `SUCCESSOR` waiting for it.
fn contest(options: &str) -> (Shell, Running, Running) {
    let shell = Shell::with_cluster(1);
    shell.write("stubborn", STUBBORN);
    let holder = shell.spawn(&format!("exec tenure run {options} k -- sh stubborn"));
    assert!(is_running(&shell.read("main")) && is_running(&shell.read("daemon")));
    let successor = shell.spawn(SUCCESSOR);
    successor.says("waiting");
    (shell, holder, successor)
}

#[test]
fn run_exits_as_its_command_did() {
    let shell = Shell::with_cluster(1);
    assert_eq!(shell.ok("echo in | tenure run k -- cat"), "in");
    shell.fails("tenure run k -- sh -c 'echo oops >&2; exit 7'", 7, "oops");
    assert_eq!(shell.run("tenure run k -- sh -c 'kill -9 $$'").code, 128 + 9);
    shell.fails("tenure run k -- no-such-program", 127, "cannot run \"no-such-program\"");
    shell.fails("touch plain; tenure run k -- ./plain", 126, "Permission denied");
    assert_eq!(shell.ok("tenure list --json"), "[]");
}

#[test]
fn commands_take_turns_with_rising_tokens() {
    let shell = Shell::with_cluster(1);
    shell.write(
        "add",
        "n=$(cat count); echo $TENURE_FENCING_TOKEN >> tokens; echo $((n+1)) > count",
    );
    shell.ok("echo 0 > count; for i in $(seq 8); do tenure run a b -- sh add & done; wait");
    assert_eq!(shell.read("count"), "8");
    let tokens: Vec<u64> = shell.read("tokens").lines().map(|t| t.parse().unwrap()).collect();
    assert!(tokens.len() == 8 && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

#[test]
fn a_run_that_gives_up_names_the_holder_and_runs_nothing() {
    let shell = Shell::with_cluster(1);
    shell.ok("tenure acquire -s k --lease 5m --label import");
    shell.fails("tenure run -n k -- touch ran", 75, "import@");
    shell.fails("tenure run -w 0.2 k -- touch ran", 75, "import@");
    shell.fails("tenure run -n -E 0 k -- touch ran", 0, "import@");
    assert!(!shell.path("ran").exists());
    shell.ok("tenure run -n -s k -- true");
}

#[test]
fn an_interrupted_wait_leaves_no_waiter() {
    let shell = Shell::with_cluster(1);
    shell.ok("tenure acquire k --lease 5m");
    for script in ["exec tenure run k -- true", "exec tenure acquire k --lease 5m"] {
        let waiter = shell.spawn(script);
        waiter.says("waiting");
        waiter.signal(Signal::INT);
        assert_eq!(waiter.wait().code, 128 + 2);
        assert_eq!(shell.json("tenure show k --json")[0]["waiter_count"], 0);
    }
}

#[test]
fn a_command_outlasts_its_ttl_while_renewals_succeed() {
    Shell::with_cluster(1).ok("tenure run --ttl 6 k -- sleep 7");
}

#[test]
fn a_minimum_hold_outlasts_the_command() {
    let shell = Shell::with_cluster(1);
    shell.ok("tenure run --hold-at-least 5m k -- true");
    shell.fails("tenure run -n k -- true", 75, "true@");
}

#[test]
fn what_a_command_leaves_running_is_gone_before_the_release() {
    let (shell, holder, successor) = contest("--ttl 4");
    shell.ok("kill -9 $(cat main)");
    assert_eq!(successor.wait().code, 0);
    assert_eq!(holder.wait().code, 128 + 9);
}

#[test]
fn descendants_are_gone_first_when_run_is_killed() {
    let (shell, holder, successor) = contest("--ttl 10");
    holder.signal(Signal::KILL);
    assert_eq!(successor.wait().code, 0);
    assert_eq!(shell.read("term"), "TERM");
}

#[test]
fn descendants_are_gone_first_when_the_whole_group_is_killed() {
    let (_shell, holder, successor) = contest("--ttl 4");
    holder.signal_group(Signal::KILL);
    assert_eq!(successor.wait().code, 0);
}

#[test]
fn descendants_are_gone_first_when_run_is_stopped() {
    let (shell, holder, successor) = contest("--ttl 10");
    holder.signal_group(Signal::STOP);
    assert_eq!(successor.wait().code, 0);
    assert_eq!(shell.read("term"), "TERM");
    holder.signal(Signal::CONT);
    let ran = holder.wait();
    assert!(ran.code == 76 && ran.err.contains("the command was stopped"), "{ran:?}");
}

#[test]
fn descendants_are_gone_first_when_the_keeper_is_killed() {
    let (shell, holder, successor) = contest("");
    shell.ok("kill -9 $(cat keeper)");
    assert_eq!(successor.wait().code, 0);
    let ran = holder.wait();
    assert!(ran.code == 1 && ran.err.contains("the keeper died"), "{ran:?}");
}

#[test]
fn descendants_are_gone_first_when_the_keeper_is_stopped() {
    let (shell, holder, successor) = contest("--ttl 5");
    shell.ok("kill -STOP $(cat keeper); tenure revoke k");
    assert_eq!(successor.wait().code, 0);
    assert_eq!(holder.wait().code, 76);
}

#[test]
fn descendants_are_gone_first_when_the_lock_is_revoked() {
    let (shell, holder, successor) = contest("--ttl 10");
    shell.ok("tenure revoke k");
    assert_eq!(successor.wait().code, 0);
    let ran = holder.wait();
    assert!(ran.code == 76 && ran.err.contains("revoked"), "{ran:?}");
    assert_eq!(shell.read("term"), "TERM");
}

#[test]
fn descendants_are_gone_first_when_the_lease_runs_out() {
    let (shell, holder, successor) = contest("--lease 10");
    assert_eq!(successor.wait().code, 0);
    let ran = holder.wait();
    assert!(ran.code == 76 && ran.err.contains("lease"), "{ran:?}");
    assert_eq!(shell.read("term"), "TERM");
}

#[test]
fn a_command_is_ended_when_the_cluster_is_gone() {
    let (mut shell, holder, _successor) = contest("--ttl 4");
    shell.cluster = None;
    assert_eq!(holder.wait().code, 76);
    assert!(!is_running(&shell.read("main")) && !is_running(&shell.read("daemon")));
}

#[test]
fn a_command_may_be_left_to_finish_and_the_loss_is_still_reported() {
    let shell = Shell::with_cluster(1);
    shell.write("work", "echo started; until test -e go; do sleep 0.05; done; echo finished");
    let holder = shell.spawn("exec tenure run --on-lost finish k -- sh work");
    holder.says("started");
    shell.ok("tenure revoke --force k");
    holder.says("letting the command finish");
    shell.ok("tenure run -n k -- touch go");
    let ran = holder.wait();
    assert!(ran.code == 76 && ran.out.contains("finished"), "{ran:?}");
}

#[test]
fn signals_are_forwarded_and_the_lock_is_kept_meanwhile() {
    let shell = Shell::with_cluster(1);
    shell.write(
        "work",
        "for s in HUP INT QUIT USR1 USR2; do trap \"echo got $s\" $s; done
         trap 'tenure check k $TENURE_FENCING_TOKEN && exit 9' TERM
         echo started; for i in $(seq 120); do sleep 1 & wait; done",
    );
    let holder = shell.spawn("exec tenure run k -- sh work");
    holder.says("started");
    use Signal as S;
    for (signal, name) in
        [(S::HUP, "HUP"), (S::INT, "INT"), (S::QUIT, "QUIT"), (S::USR1, "USR1"), (S::USR2, "USR2")]
    {
        holder.signal(signal);
        holder.says(&format!("got {name}"));
    }
    holder.signal(Signal::TERM);
    assert_eq!(holder.wait().code, 9);
}

#[test]
fn an_ignored_signal_stays_ignored_in_the_command() {
    let shell = Shell::offline();
    assert_eq!(shell.ok("nohup tenure run k -- sh -c 'kill -HUP $$; echo alive'"), "alive");
    assert_eq!(shell.run("tenure run k -- sh -c 'kill -HUP $$; echo alive'").code, 128 + 1);
}

#[test]
fn a_command_reads_the_terminal_and_gets_ctrl_c_once() {
    let shell = Shell::offline();
    shell.write(
        "work",
        "trap 'echo got INT' INT; trap 'exit 0' TERM
         read line < /dev/tty; echo \"read $line\"; for i in $(seq 120); do sleep 1 & wait; done",
    );
    let (mut keyboard, mut terminal) = (-1, -1);
    // SAFETY: `openpty` fills in two new descriptors, which nothing else owns.
    let (mut keyboard, terminal) = unsafe {
        let opened =
            libc::openpty(&mut keyboard, &mut terminal, null_mut(), null_mut(), null_mut());
        assert_eq!(opened, 0);
        (File::from_raw_fd(keyboard), File::from_raw_fd(terminal))
    };
    let mut command = shell.command("exec tenure run --ttl 5m k -- sh work");
    let take_terminal = || Ok(setsid().and_then(|_| ioctl_tiocsctty(std::io::stdin()))?);
    // SAFETY: the closure only makes system calls.
    let holder = Running::start(unsafe { command.stdin(terminal).pre_exec(take_terminal) });

    keyboard.write_all(b"hello\n").unwrap();
    holder.says("read hello");
    // With `run` stopped, a second INT from it could not merge with the terminal's.
    holder.signal(Signal::STOP);
    keyboard.write_all(b"\x03").unwrap();
    holder.says("got INT");
    holder.signal(Signal::CONT);
    let status = format!("/proc/{}/status", holder.pid().as_raw_pid());
    wait_for("run to take its INT", || {
        std::fs::read_to_string(&status)
            .unwrap()
            .contains("ShdPnd:\t0000000000000000")
            .then_some(())
    });
    holder.signal(Signal::TERM);
    let ran = holder.wait();
    assert_eq!((ran.code, ran.out.matches("got INT").count()), (0, 1), "{ran:?}");
}

#[test]
fn a_nested_run_re_enters_and_asks_only_for_what_it_lacks() {
    let shell = Shell::with_cluster(1);
    shell.write(
        "outer",
        "set -e; echo $TENURE_FENCING_TOKEN
         tenure run -n a -- tenure run -n -s a -- printenv TENURE_FENCING_TOKEN
         tenure run -n a b -- tenure run -n a b -- printenv TENURE_FENCING_TOKENS
         tenure check a $TENURE_FENCING_TOKEN > /dev/null",
    );
    let out = shell.ok("url=$TENURE_URL; TENURE_URL=wrong:// tenure --url $url run a -- sh outer");
    let tokens: Vec<u64> = out.split_whitespace().map(|token| token.parse().unwrap()).collect();
    let [outer, again, a, b] = tokens[..] else { panic!("{out}") };
    assert!(again == outer && a == outer && b > outer, "{out}");
}

#[test]
fn a_nested_claim_that_would_wait_for_its_parent_is_refused() {
    let shell = Shell::with_cluster(1);
    shell.fails("tenure run -s k -- tenure run k -- true", 75, "holds it shared");
    shell.fails("tenure run k -- tenure acquire k --lease 5m", 75, "holds it exclusive");
}

#[test]
fn a_copied_or_outdated_environment_does_not_re_enter() {
    let shell = Shell::with_cluster(1);
    let holder = shell.spawn("exec tenure run k -- sh -c 'echo $TENURE_HELD > held; sleep 120'");
    shell.read("held");
    shell.fails("TENURE_HELD=$(cat held) tenure run -n k -- true", 75, "has held");
    drop(holder);

    shell.write(
        "work",
        "tenure revoke --force j; tenure acquire j --lease 5m; tenure run -n j -- touch ran",
    );
    shell.fails("tenure run --on-lost finish j -- sh work", 76, "has held");
    assert!(!shell.path("ran").exists());
}

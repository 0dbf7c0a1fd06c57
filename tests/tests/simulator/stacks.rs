//! librdmacm, libfabric, UCX and Open MPI, from Debian's packages, run unmodified on the simulated cards.

use std::process::Command;
use std::{env, iter, thread};

use gilboa_tests::pair::Server;
use gilboa_tests::programs::compile;
use gilboa_tests::simulator::{assert_served_by, device_names, eventually, report};
use gilboa_tests::{checkout, finish, gilboa_path, passes_under, rerun_under};
use tempfile::TempPath;

const CARDS: [&str; 2] = ["connectx3", "arbel"];
/// Cards, and whether the C provider serves them.
const OTHER_SETTINGS: [(&str, bool); 4] =
    [("connectx3", true), ("arbel", true), ("tavor", true), ("tavor", false)];
/// The first port of the first card. Its clients are on the second card.
const SERVER: &str = "198.18.0.1";

/// Runs `body` under `--check`, and fails unless the chosen provider served it in silence.
/// `card` may be followed by more options.
fn silently(card: &str, is_stock: bool, body: impl FnOnce()) {
    let options = ["--check", "--sim"].into_iter().chain(card.split(' '));
    let options: Vec<_> = options.chain(is_stock.then_some("--stock")).collect();
    let run = rerun_under(&options, || {
        body();
        assert_served_by(is_stock);
    });
    if let Some(run) = run.map(|run| run.succeeded()) {
        assert!(!run.stderr.contains("gilboa:"), "{card}: {}", run.stderr);
    }
}

/// Runs a program that must succeed and get no diagnosis, and returns its output.
fn output_of(command: &mut Command) -> String {
    let mut finished = finish(command);
    // At its very end, rping closes its channel under the thread that reads it, which may notice.
    if !finished.stderr.contains("rdma_get_cm_event: ") || command.get_program() != "rping" {
        finished = finished.succeeded();
    }
    assert!(!finished.stderr.contains("gilboa:"), "{}: {}", finished.command, finished.stderr);
    finished.stdout
}

/// The payload bytes that each card has moved as requester.
fn bytes_moved() -> Vec<u64> {
    report()["cards"].as_array().unwrap().iter().map(|it| it["bytes"].as_u64().unwrap()).collect()
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a server and a client that meet through `rdma_cm`, and returns the client's output.
fn through_the_manager(server: &str, client: &str) -> String {
    thread::scope(|scope| {
        let serving = scope.spawn(|| output_of(&mut command(server)));
        let listens = || !report()["listeners"].as_array().unwrap().is_empty();
        eventually("the server listens", || listens() || serving.is_finished());
        output_of(&mut command(client))
    })
}

fn rping_and_perftest(card: &str, is_stock: bool) {
    silently(card, is_stock, || {
        for address in [SERVER, "127.0.0.1"] {
            let [server, client] =
                ["-s", "-c -v"].map(|it| format!("rping {it} -a {address} -C 5 -V"));
            assert_eq!(through_the_manager(&server, &client).matches("ping data").count(), 5);
        }
        let before = bytes_moved()[1];
        let line = "ib_write_bw -R -F -n 20 -s 65536";
        through_the_manager(line, &format!("{line} {SERVER}"));
        assert!(bytes_moved()[1] - before >= 20 * 65536);
    });
}

#[test]
fn rping_and_perftest_connect_through_rdma_cm() {
    for card in CARDS {
        rping_and_perftest(card, false);
        rping_and_perftest(card, true);
    }
}

#[test]
#[ignore = "matrix: the other cards"]
fn rping_and_perftest_connect_through_rdma_cm_on_every_card() {
    for card in ["tavor", "arbel-compat", "sinai", "connectx2", "connectx3-roce"] {
        rping_and_perftest(card, false);
        rping_and_perftest(card, true);
    }
}

#[test]
fn rdma_cm_serves_connections_datagrams_and_groups() {
    let everywhere = ["connected", "datagrams", "multicast"];
    let once = ["refused", "channels", "killed_peer", "faults"];
    for (card, more) in [("connectx3", &once[..]), ("tavor", &[]), ("connectx3-roce", &[])] {
        passes_under(&["--sim", card], || {
            let program = compile("connection_manager.c", &["-lrdmacm", "-libverbs"]);
            for case in everywhere.iter().chain(more) {
                finish(Command::new(&program).arg(case).env("GILBOA", gilboa_path())).succeeded();
            }
            assert_eq!(report()["listeners"], serde_json::json!([]));
        });
    }
}

/// Makes this process's children listen on loopback where they ask for every interface.
fn keep_to_loopback() -> TempPath {
    let library = compile("bind_loopback.c", &["-shared", "-fPIC"]);
    let preloads = format!("{}:{}", env::var("LD_PRELOAD").unwrap(), library.display());
    // SAFETY: a simulated run has only this test, which has started no thread.
    unsafe { env::set_var("LD_PRELOAD", preloads) };
    library
}

fn ucx_perftest(card: &str, is_stock: bool) {
    silently(card, is_stock, || {
        let _library = keep_to_loopback();
        for test in [
            "am_bw -x rc_verbs -D bcopy",
            "am_bw -x ud_verbs -D bcopy",
            "put_bw -x rc_verbs -D zcopy",
        ] {
            let before = bytes_moved()[1];
            let names = device_names();
            let [near, far] =
                [0, 1].map(|card| format!("-d {}:1 -t {test} -s 1024 -n 100 -w 5", names[card]));
            let server = Server::start("ucx_perftest", &near);
            let printed = output_of(&mut server.client("ucx_perftest", &far));
            let (has_succeeded, served) = server.outcome();
            assert!(has_succeeded && !served.contains("gilboa:"), "{test}: {served}");
            assert!(
                printed.contains("Final:") && bytes_moved()[1] - before >= 100 * 1024,
                "{test}: {printed}"
            );
        }
    });
}

fn fi_pingpong(card: &str, is_stock: bool) {
    silently(card, is_stock, || {
        let _library = keep_to_loopback();
        if !card.starts_with("connectx") {
            // SAFETY: a simulated run has only this test, which has started no thread.
            unsafe { env::set_var("FI_UNIVERSE_SIZE", "16") };
        }
        let program = checkout().join("tests/programs/fi_pingpong.sh");
        for endpoint in ["msg", "rdm"] {
            let before = bytes_moved();
            let options = format!("-p verbs -e {endpoint} -I 5 -S 4096 -c");
            // An `rdm` end that sees a disconnection destroys its QP, and loses any completion that
            // came since its last poll. The server must read such events, so it is not waited for.
            // The client, which checks the data both ways, need not read any once it is connected.
            let server = Server::start(&program, &options);
            let mut client = server.client(&program, &options);
            let printed =
                output_of(client.env("FI_OFI_RXM_CM_PROGRESS_INTERVAL", i32::MAX.to_string()));
            let moved = bytes_moved().into_iter().zip(before).map(|(after, before)| after - before);
            assert!(moved.min() >= Some(5 * 4096) && printed.contains("=5"), "{printed}");
        }
    });
}

#[test]
fn libfabric_runs_on_infiniband() {
    [false, true].into_iter().for_each(|is_stock| fi_pingpong("connectx3", is_stock));
}

#[test]
#[ignore = "matrix: the other cards"]
fn libfabric_runs_on_the_other_cards() {
    for card in ["tavor", "arbel", "connectx3-roce"] {
        [false, true].into_iter().for_each(|is_stock| fi_pingpong(card, is_stock));
    }
}

/// This many ranks on each card. They may use nothing but the cards to reach each other.
fn mpi_job(card: &str, ranks: usize, is_stock: bool) {
    silently(card, is_stock, || {
        let flags = output_of(&mut command("mpicc --showme"));
        let job = compile("mpi_job.c", &flags.split_whitespace().skip(1).collect::<Vec<_>>());
        let (_library, session) = (keep_to_loopback(), tempfile::tempdir().unwrap());
        let mut mpirun = command(
            "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 \
             --mca oob_tcp_if_include lo --mca btl self \
             --mca pml ucx --mca osc ucx --mca opal_common_ucx_devices any",
        );
        for (separator, name) in iter::once(None).chain(iter::repeat(Some(":"))).zip(device_names())
        {
            mpirun
                .args(separator)
                .args(["-n", &ranks.to_string(), "env", &format!("UCX_NET_DEVICES={name}:1")])
                .arg(&job);
        }
        let printed =
            output_of(mpirun.env("UCX_TLS", "rc_v,ud_v,self").env("TMPDIR", session.path()));
        let all = ranks * device_names().len();
        assert_eq!(printed.matches(&format!("of {all} is right")).count(), all, "{printed}");
        // Each rank's largest message alone has 400,000 bytes.
        assert!(
            bytes_moved().iter().all(|&bytes| bytes >= 400_000 * ranks as u64),
            "{:?}",
            bytes_moved()
        );
    });
}

#[test]
fn ucx_perftest_runs_over_rc_and_ud() {
    CARDS.into_iter().for_each(|card| ucx_perftest(card, false));
}

#[test]
fn an_open_mpi_job_gets_right_results() {
    CARDS.into_iter().for_each(|card| mpi_job(card, 2, false));
}

#[test]
#[ignore = "matrix: the C providers, and Tavor"]
fn ucx_perftest_runs_in_the_other_settings() {
    OTHER_SETTINGS.into_iter().for_each(|(card, is_stock)| ucx_perftest(card, is_stock));
}

#[test]
#[ignore = "matrix: the C providers, and Tavor"]
fn an_open_mpi_job_runs_in_the_other_settings() {
    OTHER_SETTINGS.into_iter().for_each(|(card, is_stock)| mpi_job(card, 2, is_stock));
}

#[test]
#[ignore = "matrix: eight ranks"]
fn an_open_mpi_job_runs_over_eight_cards() {
    [false, true].into_iter().for_each(|is_stock| mpi_job("connectx3 --cards 8", 1, is_stock));
}

//! Both providers under Debian's own kernel drivers, and the preloaded front end held against them.
//!
//! A boot takes seconds, so each test runs many checks in one guest.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use gilboa_tests::guest::{is_copy, one_at_a_time, passes_in_guest};
use gilboa_tests::simulator::device_names;
use gilboa_tests::{CARDS, checkout, finish, gilboa, i686, pair, passes_under};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Provider {
    Gilboa,
    Stock,
}

#[derive(Clone, Copy, PartialEq)]
enum Extent {
    OneOfEachKind,
    All,
}

/// The checks for one card and provider, made from inside `gilboa run`.
struct Checks<'a> {
    card: &'a str,
    provider: Provider,
}

impl Checks<'_> {
    /// Goes on with what a nested `gilboa run --stock` selects, which saves a boot.
    fn switch_to_stock(&mut self) {
        let show = ["run", "--stock", "--", "sh", "-c", "printf %s \"$RDMAV_DRIVERS\""];
        let drivers = finish(gilboa().args(show)).succeeded().stdout;
        // SAFETY: a copy runs one test, and that has no other thread.
        unsafe { env::set_var("RDMAV_DRIVERS", drivers) };
        self.provider = Provider::Stock;
    }

    fn is_connectx(&self) -> bool {
        self.card.starts_with("connectx")
    }

    /// Each library is known by its file, as the loader reports it.
    fn assert_served(&self, listing: &str) {
        let library = match self.provider {
            Provider::Gilboa => "libgilboa",
            Provider::Stock if self.is_connectx() => "libmlx4",
            Provider::Stock => "libmthca",
        };
        let prefix = if self.is_connectx() { "mlx4_" } else { "mthca" };
        for device in [0, 1].map(|index| format!("{prefix}{index}")) {
            let path = listing.lines().find_map(|line| line.strip_prefix(&format!("{device} ")));
            let file = path.and_then(|path| path.rsplit('/').next());
            assert!(file.is_some_and(|file| file.starts_with(library)), "not {library}: {listing}");
        }
    }

    /// libibverbs learns of the cards by netlink, and the provider's commands go by ioctl.
    fn discovery_and_commands(&self) {
        let mut strace = Command::new("strace");
        strace
            .args(["-y", "-e", "trace=socket,openat,ioctl,write"])
            .arg(built(self.card, "provider_of"));
        let run = finish(&mut strace).succeeded();
        self.assert_served(&run.stdout);
        let calls = |parts: &[&str]| {
            run.stderr.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count()
        };
        assert!(calls(&["socket(", "NETLINK_RDMA"]) > 0, "{}", run.stderr);
        // libibverbs lists this folder only if netlink has failed it.
        assert_eq!(calls(&["\"/sys/class/infiniband_verbs\""]), 0, "{}", run.stderr);
        // On each card: a context, a PD, and its release.
        assert!(calls(&["ioctl(", "/dev/infiniband/uverbs", ") = 0"]) >= 6, "{}", run.stderr);
        assert_eq!(calls(&["write(", "</dev/infiniband/uverbs"]), 0, "{}", run.stderr);
    }

    /// Each kind of queue that the kernel describes to a card in a way of its own.
    fn kinds_of_queue(&self) {
        let port = if self.card == "sinai" { 1 } else { 2 };
        stock_pair("ibv_rc_pingpong", &format!("-n 20 -e -s 16 -g 0 -i {port}"), "20 iters");
        stock_pair("ibv_ud_pingpong", &format!("-n 20 -e -c -s 1000 -i {port}"), "20 iters");
        stock_pair("ibv_srq_pingpong", "-n 20 -e -c -q 4", "20 iters");
        if self.is_connectx() {
            stock_pair("ibv_xsrq_pingpong", "-n 20 -e", "success");
        }
    }

    fn stock_programs(&self) {
        self.kinds_of_queue();
        stock_pair("ibv_rc_pingpong", "-n 20 -c -s 10000", "20 iters");
        stock_pair("ibv_uc_pingpong", "-n 20 -e -c", "20 iters");
        for program in ["ib_write_bw", "ib_read_bw", "ib_atomic_bw"] {
            stock_pair(program, "-F -n 20", "BW average");
        }
    }

    fn both_widths(&self, extent: Extent) {
        let narrow =
            finish(Command::new(i686::program("env")).arg(built(self.card, "provider_of_32")));
        self.assert_served(&narrow.succeeded().stdout);
        self.assert_served(
            &finish(&mut Command::new(built(self.card, "provider_of"))).succeeded().stdout,
        );
        let (wide, narrow) = (Path::new("ibv_rc_pingpong"), &*i686::program("ibv_rc_pingpong"));
        let pairings = [[wide, narrow], [narrow, wide], [narrow, narrow], [wide, wide]];
        for pairing in &pairings[..if extent == Extent::All { 4 } else { 1 }] {
            run_pair(*pairing, "-n 20 -e -c", "20 iters");
        }
    }

    fn record_script(&self, front_end: &str) {
        let run = finish(&mut Command::new(built(self.card, "verbs_script"))).succeeded();
        fs::write(transcript(self.card, self.provider, front_end), run.stdout).unwrap();
    }
}

/// Runs a server on the first card and a client on the second; both must print `proof`.
fn run_pair([server, client]: [&Path; 2], options: &str, proof: &str) {
    let printed = pair::succeeds(server, client, options);
    assert!(printed.matches(proof).count() == 2 && !printed.contains("invalid data"), "{printed}");
}

fn stock_pair(program: &str, options: &str, proof: &str) {
    run_pair([Path::new(program); 2], options, proof);
}

fn own_pingpong() {
    let run = finish(gilboa().args(["pingpong", "--iterations", "20"])).succeeded();
    let wanted = format!("between {}: 20 round trips", device_names().join(" and "));
    assert!(run.stdout.contains(&wanted), "{run:?}");
}

/// A file that a test and its copies share.
fn built(card: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("vm-{card}-{name}"))
}

fn transcript(card: &str, provider: Provider, front_end: &str) -> PathBuf {
    built(card, &format!("{provider:?}-{front_end}.txt"))
}

fn build_programs(card: &str) {
    let programs = checkout().join("tests/programs");
    let compile = |name, sources: &[&str], libraries: Vec<OsString>| {
        let mut gcc = Command::new("gcc");
        gcc.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(built(card, name));
        finish(gcc.args(sources.iter().map(|source| programs.join(source))).args(libraries))
            .succeeded();
    };
    let script = ["verbs_script/main.c", "verbs_script/qps.c", "verbs_script/resources.c"];
    compile("verbs_script", &script, vec!["-libverbs".into()]);
    compile("provider_of", &["provider_of.c"], vec!["-libverbs".into()]);
    compile("provider_of_32", &["provider_of.c"], i686::gcc_arguments());
}

/// Where the two differ, the kernel is right.
fn compare_transcripts(card: &str, provider: Provider) {
    let [real, played] = ["vm", "preloaded"].map(|front_end| {
        let path = transcript(card, provider, front_end);
        fs::read_to_string(&path).and_then(|text| fs::remove_file(path).map(|()| text)).unwrap()
    });
    assert!(real.ends_with("close: ok\n") && real.contains(": errno 22\n"), "{real}");
    let only_in = |one: &str, other: &str| {
        let others: BTreeSet<_> = other.lines().collect();
        one.lines().filter(|line| !others.contains(line)).collect::<Vec<_>>().join("\n")
    };
    assert!(
        real == played,
        "{card}, {provider:?}\n--- only under Linux\n{}\n--- only under the preloaded front end\n{}",
        only_in(&real, &played),
        only_in(&played, &real)
    );
}

/// One guest, and the preloaded front end beside it. The script of verbs runs under both providers,
/// and the stock programs under gilboa and, for [`Extent::All`], under the C provider.
fn prove(card: &str, extent: Extent) {
    let _turn = one_at_a_time();
    if !is_copy() {
        i686::gilboa_for_both_widths();
        build_programs(card);
    }
    passes_in_guest(&["--sim", card, "--vm"], || {
        let mut checks = Checks { card, provider: Provider::Gilboa };
        checks.discovery_and_commands();
        match extent {
            Extent::OneOfEachKind => checks.kinds_of_queue(),
            Extent::All => checks.stock_programs(),
        }
        own_pingpong();
        checks.both_widths(extent);
        checks.record_script("vm");
        checks.switch_to_stock();
        checks.discovery_and_commands();
        if extent == Extent::All {
            checks.stock_programs();
        }
        checks.record_script("vm");
    });
    passes_under(&["--sim", card], || {
        let mut checks = Checks { card, provider: Provider::Gilboa };
        checks.both_widths(extent);
        checks.record_script("preloaded");
        checks.switch_to_stock();
        checks.record_script("preloaded");
    });
    if !is_copy() {
        compare_transcripts(card, Provider::Stock);
        compare_transcripts(card, Provider::Gilboa);
    }
}

#[test]
fn tavor_under_ib_mthca() {
    prove("tavor", Extent::OneOfEachKind);
}

#[test]
fn arbel_under_ib_mthca() {
    prove("arbel", Extent::OneOfEachKind);
}

#[test]
fn connectx3_under_mlx4() {
    prove("connectx3", Extent::OneOfEachKind);
}

#[test]
#[ignore = "matrix: a guest for each card, with the stock programs under both providers"]
fn every_card_under_its_driver() {
    CARDS.into_iter().for_each(|card| prove(card, Extent::All));
}

#[test]
#[ignore = "matrix: a guest for each card"]
fn every_card_in_a_guest_started_with_stock() {
    let _turn = one_at_a_time();
    for card in CARDS {
        if !is_copy() {
            build_programs(card);
        }
        passes_in_guest(&["--sim", card, "--vm", "--stock"], || {
            let checks = Checks { card, provider: Provider::Stock };
            checks.discovery_and_commands();
            checks.stock_programs();
        });
    }
}

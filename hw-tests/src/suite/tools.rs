//! The stock tools: libibverbs' pingpongs and perftest. They inherit the worker's provider.

use std::fs::{self, File};
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, io, process};

use anyhow::{Context, Result, bail, ensure};

use super::{Skip, Station};
use crate::results::record::{Figure, rounded};
use crate::system::{self, Inbox};

/// Fits the smallest MTU in use, which bounds a datagram.
const PINGPONG_BYTES: u32 = 1024;
const SRQ_QPS: u32 = 4;
const LATENCY_BYTES: u32 = 8;
const BANDWIDTH_BYTES: u32 = 65_536;
/// A port that was free a moment ago may be taken before the tool binds it.
const PORT_ATTEMPTS: usize = 3;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

pub fn pingpong(station: &Station, tool: &str) -> Result<()> {
    let job = &station.peers.job;
    let shared = tool == "ibv_srq_pingpong";
    // -c has the tool check what it receives.
    let mut options = format!("-c -s {PINGPONG_BYTES} -n {}", job.effort.iterations);
    if shared {
        options += &format!(" -q {SRQ_QPS}");
    }
    if station.address.global {
        options += &format!(" -g {}", job.gid_index);
    }
    let output = run(station, tool, &options)?;
    ensure!(!output.contains("invalid data"), "corrupted payload, says {tool}");
    if !station.peers.is_server() {
        // With several queue pairs, that many round trips are under way at once.
        let trip = per_iteration(&output)? * f64::from(if shared { SRQ_QPS } else { 1 });
        let latency_us = Some(rounded(trip / 2.0));
        station.record(Figure { bytes: PINGPONG_BYTES, latency_us, ..Figure::default() });
    }
    Ok(())
}

pub fn perftest(station: &Station, tool: &str) -> Result<()> {
    // These two send their result over TCP as a C `long`, and then misread each other.
    let mixed = station.peers.swap(&usize::BITS)? != usize::BITS;
    if mixed && ["ib_write_bw", "ib_read_bw"].contains(&tool) {
        return Err(Skip(format!("{tool} itself does not work between word sizes")).into());
    }
    let job = &station.peers.job;
    let (bytes, unit) = if tool.ends_with("_bw") {
        (BANDWIDTH_BYTES, "--report_gbits")
    } else {
        (LATENCY_BYTES, "")
    };
    let mut options = format!("-F -s {bytes} -n {} {unit}", job.effort.iterations);
    if station.address.global {
        options += &format!(" -x {}", job.gid_index);
    }
    let output = run(station, tool, &options)?;
    if !station.peers.is_server() {
        station.record(table_row(&output)?);
    }
    Ok(())
}

/// Runs `tool` on both ends, the server first, and returns what it printed on this one.
fn run(station: &Station, tool: &str, options: &str) -> Result<String> {
    let (peers, path) = (station.peers, find(tool)?);
    let start = |port: u16, server: Option<&str>| {
        let mut command = process::Command::new(&path);
        command.args(options.split_whitespace()).args(["-d", &peers.job.device]);
        command.args(["-i", &peers.job.port.to_string(), "-p", &port.to_string()]).args(server);
        eprintln!("{command:?}");
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        system::dies_with_parent(&mut command)
            .spawn()
            .with_context(|| format!("cannot start {tool}"))
    };
    peers.meet()?;
    let mut child = if peers.is_server() {
        let (child, port) = listen(station, |port| start(port, None))?;
        peers.tell(1, &port)?;
        child
    } else {
        start(peers.hear(0)?, Some(&peers.job.server_address))?
    };
    let (mut output, since) =
        (Inbox::new(child.stdout.take().expect("piped above")), Instant::now());
    let mut waited = Ok(());
    while !output.is_closed() && waited.is_ok() && output.bytes.len() < MAX_OUTPUT_BYTES {
        system::wait_readable([output.descriptor()], Duration::from_millis(100));
        output.fill();
        waited = peers.keep_waiting(since, &format!("{tool}, which has hung"));
    }
    let text = String::from_utf8_lossy(&output.bytes).into_owned();
    eprint!("{text}");
    waited?;
    ensure!(output.is_closed(), "{tool} prints without end");
    let status = child.wait()?;
    ensure!(status.success(), "{tool} {}", system::describe(status));
    Ok(text)
}

/// Starts a server on a free port, and waits until it listens there or has finished.
fn listen(
    station: &Station,
    start: impl Fn(u16) -> Result<process::Child>,
) -> Result<(process::Child, u16)> {
    let mut attempts = 0;
    loop {
        let port = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr()?.port();
        let (mut child, since) = (start(port)?, Instant::now());
        while child.try_wait()?.is_none() && !is_listening(port) {
            std::thread::sleep(Duration::from_millis(2));
            station.peers.keep_waiting(since, "the tool to listen")?;
        }
        attempts += 1;
        match child.try_wait()? {
            Some(status) if !status.success() && attempts == PORT_ATTEMPTS => {
                io::copy(child.stdout.as_mut().expect("piped"), &mut io::stderr())?;
                bail!("the tool {} before it listened", system::describe(status));
            }
            Some(status) if !status.success() => {}
            _ => return Ok((child, port)),
        }
    }
}

/// Connecting would tell too, but the tools serve only their first caller.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).any(|table| {
        table.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().take(4).collect();
            matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
        })
    })
}

/// The first `tool` in `PATH` that has this worker's word size.
fn find(tool: &str) -> Result<PathBuf, Skip> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut found = env::split_paths(&path)
        .map(|folder| folder.join(tool))
        .filter(|path| path.is_file())
        .peekable();
    let bits = usize::BITS;
    let reason = match found.peek() {
        Some(_) => format!("{tool} is not installed as a {bits}-bit program"),
        None => format!("{tool} is not installed"),
    };
    found.find(|path| word_size(path).is_none_or(|size| size == bits)).ok_or(Skip(reason))
}

/// `None` for a script.
fn word_size(program: &Path) -> Option<u32> {
    let mut header = [0; 5];
    File::open(program).and_then(|mut file| file.read_exact(&mut header)).ok()?;
    header.starts_with(b"\x7fELF").then_some(u32::from(header[4]) * 32)
}

/// From "1000 iters in 0.01 seconds = 9.76 usec/iter".
fn per_iteration(output: &str) -> Result<f64> {
    let figure =
        output.lines().find_map(|line| line.strip_suffix(" usec/iter")?.rsplit(' ').next());
    figure
        .and_then(|figure| figure.parse().ok())
        .context("the tool printed no time for an iteration")
}

/// Reads perftest's table by its headings, since its columns have changed between versions.
fn table_row(output: &str) -> Result<Figure> {
    let mut lines = output.lines().skip_while(|line| !line.trim_start().starts_with("#bytes"));
    let headings = lines.next().context("the tool printed no table")?;
    let headings = headings.replace("BW ", "BW_").replace("% percentile", "%_percentile");
    let numbers =
        |line: &str| line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
    let row = lines
        .filter_map(numbers)
        .find(|row| !row.is_empty())
        .context("the tool's table is empty")?;
    let column =
        |name| row.get(headings.split_whitespace().position(|heading| heading == name)?).copied();
    let figure = Figure {
        bytes: row[0] as u32,
        latency_us: column("t_typical[usec]"),
        p90_us: None,
        p99_us: column("99%_percentile[usec]"),
        max_us: column("t_max[usec]"),
        gbps: column("BW_average[Gb/sec]"),
    };
    ensure!(figure.latency_us.or(figure.gbps).is_some(), "the tool's table has unknown columns");
    Ok(figure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perftest_tables_are_read_by_heading() {
        let latency = table_row(
            " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
             t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n\
             Conflicting CPU frequency values detected\n 8  1000  1.1  9.5  1.25 \t 1.3  0.1  2.5  9.0\n",
        );
        let expected = Figure {
            bytes: 8,
            latency_us: Some(1.25),
            p99_us: Some(2.5),
            max_us: Some(9.5),
            ..Figure::default()
        };
        assert_eq!(latency.unwrap(), expected);
        let heading = " #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]\n";
        assert_eq!(
            table_row(&format!("{heading} 65536 1000 7.9 7.5 0.01")).unwrap().gbps,
            Some(7.5)
        );
        assert!(table_row(heading).is_err());
    }
}

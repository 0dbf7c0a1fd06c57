//! Runs a plan: surveys the nodes, then works through the matrix of each pair.

mod conduct;
mod link;
mod pool;
mod roster;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

pub use link::Launcher;
pub use roster::Candidate;

use crate::input::plan::Plan;
use crate::protocol::{Job, Verdict};
use crate::results::plausible;
use crate::results::record::{Cell, End, FORMAT, Figure, Outcome, Provider, Run, rounded};
use crate::results::trend::{Identity, Trends};
use crate::suite::Test;
use crate::system;
use conduct::{Part, Trouble, conduct};
use pool::Pool;
use roster::{Node, Pair, Seat};

/// Where and how a plan runs.
pub struct Setup {
    /// How the nodes are reached.
    pub launcher: Launcher,
    /// Where `gilboa` may be on the nodes. The first of each word size is used.
    pub candidates: Vec<Candidate>,
    /// The directory of a simulated fabric that every end joins.
    pub fabric: Option<String>,
    /// Whether the probes run. They break rules on purpose, for which the simulator fails a run.
    pub probes: bool,
}

/// A cell that has just ended.
pub struct Progress<'a> {
    /// How many have ended, with this one.
    pub done: usize,
    /// How many the run has.
    pub total: usize,
    /// The cell.
    pub cell: &'a Cell,
    /// Its server and its client.
    pub ends: [&'a End; 2],
}

/// Runs `plan`, and judges its figures by `trends`. From here on a signal only cuts the run short.
pub fn run(
    plan: &Plan,
    setup: Setup,
    trends: &Trends,
    show: &(dyn Fn(Progress) + Sync),
) -> Result<Run> {
    let this_host = [system::host_and_kernel().0];
    let names = if plan.nodes.names().is_empty() { &this_host } else { plan.nodes.names() };
    if let Some(stray) = plan.stray_node(names) {
        bail!("the plan has ports for {stray}, which is not one of the run's nodes");
    }
    system::catch_interrupts();
    system::allow_many_files();
    let (start, started) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
    let pool = Pool::new(setup.launcher, Duration::from_secs(plan.timeout.into()));
    let job = Job {
        test: None,
        role: 0,
        provider: Provider::Stock,
        fabric: setup.fabric,
        device: String::new(),
        port: 0,
        gid_index: plan.gid_index,
        server_address: String::new(),
        timeout: plan.timeout,
        effort: plan.effort.clone(),
    };
    let nodes =
        side_by_side(names, |name| Node::survey(&pool, name, &setup.candidates, plan, &job));
    let rounds = roster::rounds(&nodes, plan);
    let seatings = rounds.iter().flatten().map(|[servers, clients]| servers.len() * clients.len());
    let total = seatings.sum::<usize>() * plan.tests.len();
    let runner = Runner {
        plan,
        pool,
        job,
        trends,
        show,
        probes: setup.probes,
        total,
        done: AtomicUsize::new(0),
    };

    let (mut ends, mut cells) = (Vec::new(), Vec::new());
    for round in rounds {
        let results = side_by_side(&round, |pair| runner.run_pair(pair));
        for ([servers, clients], results) in round.into_iter().zip(results) {
            let (first_server, first_client) = (ends.len(), ends.len() + servers.len());
            ends.extend(servers.into_iter().chain(clients).map(|seat| seat.end));
            cells.extend(results.into_iter().map(|cell| Cell {
                server: first_server + cell.server,
                client: first_client + cell.client,
                ..cell
            }));
        }
    }
    Ok(Run {
        format: FORMAT,
        started_ms: started.as_millis() as u64,
        seconds: rounded(start.elapsed().as_secs_f64()),
        interrupted: system::interrupted(),
        iterations: plan.effort.iterations,
        ends,
        cells,
    })
}

fn side_by_side<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a lane of the run panicked"))
            .collect()
    })
}

struct Runner<'a> {
    plan: &'a Plan,
    pool: Pool,
    /// What all jobs share.
    job: Job,
    trends: &'a Trends,
    show: &'a (dyn Fn(Progress) + Sync),
    probes: bool,
    total: usize,
    done: AtomicUsize,
}

impl Runner<'_> {
    /// The pair's cells, which name their ends by their place among the pair's seats.
    fn run_pair(&self, [servers, clients]: &Pair) -> Vec<Cell> {
        let mut cells = Vec::new();
        // Providers take turns within a test, so that a drifting machine favours neither.
        for test in &self.plan.tests {
            for (client, client_seat) in clients.iter().enumerate() {
                for (server, server_seat) in servers.iter().enumerate() {
                    if system::interrupted() {
                        return cells;
                    }
                    let cell =
                        Cell { server, client, ..self.run_cell(test, [server_seat, client_seat]) };
                    let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
                    let ends = [&server_seat.end, &client_seat.end];
                    (self.show)(Progress { done, total: self.total, cell: &cell, ends });
                    cells.push(cell);
                }
            }
        }
        cells
    }

    fn run_cell(&self, test: &Test, seats: [&Seat; 2]) -> Cell {
        let start = Instant::now();
        let identity =
            Identity::new(test.name, seats.map(|seat| &seat.end), self.plan.effort.iterations);
        let mut observations = Vec::new();
        let judged = self.trends.judge(&identity, || self.measure(test, seats, &mut observations));
        let (figures, Trouble { outcome, cause, log }) = match judged {
            Ok((figures, None)) => (figures, Trouble::new(Outcome::Passed, "")),
            Ok((figures, Some(slower))) => (figures, Trouble::new(Outcome::Regressed, slower)),
            Err(trouble) => (Vec::new(), trouble),
        };
        let (test, seconds) = (test.name.into(), rounded(start.elapsed().as_secs_f64()));
        Cell { test, server: 0, client: 0, outcome, seconds, cause, log, observations, figures }
    }

    fn measure(
        &self,
        test: &Test,
        seats: [&Seat; 2],
        observations: &mut Vec<String>,
    ) -> Result<Vec<Figure>, Trouble> {
        let parts = self.parts(test, seats)?;
        if test.name.starts_with("probe/") && !self.probes {
            let reason = "a probe needs a real card: a simulated one only repeats the inference";
            return Err(Trouble::new(Outcome::Skipped, reason));
        }
        let performance = conduct(&self.pool, &parts)?;
        let mut figures = Vec::new();
        for verdict in performance.verdicts {
            if let Verdict::Passed(measured, seen) = verdict {
                figures.extend(measured);
                observations.extend(seen);
            }
        }
        let limit = plausible::rate_limit(seats.map(|seat| &seat.end));
        plausible::check(&figures, performance.seconds, limit).map_err(|cause| Trouble {
            outcome: Outcome::Failed,
            cause,
            log: performance.log,
        })?;
        Ok(figures)
    }

    fn parts<'a>(&self, test: &Test, seats: [&'a Seat; 2]) -> Result<Vec<Part<'a>>, Trouble> {
        let accesses = match seats.map(|seat| seat.access.as_ref()) {
            [Ok(server), Ok(client)] => [server, client],
            [Err(a), Err(b)] => return Err(if b.outcome > a.outcome { b } else { a }.clone()),
            [Err(trouble), _] | [_, Err(trouble)] => return Err(trouble.clone()),
        };
        let [server, client] = accesses;
        let one_host = server.host == client.host && server.address == client.address;
        let server_address = if one_host { "127.0.0.1" } else { &server.address };
        let part = |role: u8| {
            let side = usize::from(role > 0);
            let (end, access) = (&seats[side].end, accesses[side]);
            let who = match (role, test.clients) {
                (0, _) => "the server".into(),
                (_, 1) => "the client".into(),
                _ => format!("client {role}"),
            };
            let job = Job {
                test: Some(test.name.into()),
                role,
                provider: end.provider,
                device: access.port.device.clone(),
                port: access.port.number,
                server_address: server_address.into(),
                ..self.job.clone()
            };
            Part {
                name: format!("{who} on {}", end.node),
                node: &end.node,
                gilboa: &access.gilboa,
                job,
            }
        };
        Ok((0..=test.clients).map(part).collect())
    }
}

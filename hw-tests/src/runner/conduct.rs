//! Runs one job on its ends: relays between them, watches them, and finds who is to blame.

use std::time::{Duration, Instant};

use super::link::{Link, Refusal, keep_last};
use super::pool::Pool;
use crate::protocol::{Job, Message, Verdict};
use crate::results::record::Outcome;
use crate::system;

/// How much of each end's output is kept.
const LOG_BYTES: usize = 16 << 10;
/// When one end fails, the others get this long to show whether they are the cause.
const GRACE: Duration = Duration::from_millis(250);
/// How long a keeper gets to kill its worker before it is given up as well.
const STOPPING_TIME: Duration = Duration::from_secs(10);
/// Starting a worker loads libraries, perhaps over a network, whatever the plan's timeout.
const MIN_STARTING_TIME: Duration = Duration::from_secs(20);
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// One end's part.
pub struct Part<'a> {
    /// For messages: "the server on a".
    pub name: String,
    pub node: &'a str,
    pub gilboa: &'a str,
    pub job: Job,
}

/// Why a job did not pass.
#[derive(Clone, Debug)]
pub struct Trouble {
    pub outcome: Outcome,
    pub cause: String,
    pub log: String,
}

impl Trouble {
    pub fn new(outcome: Outcome, cause: impl Into<String>) -> Self {
        Self { outcome, cause: cause.into(), log: String::new() }
    }
}

impl From<Refusal> for Trouble {
    fn from((Refusal::Missing(cause) | Refusal::Broken(cause)): Refusal) -> Self {
        Self::new(Outcome::Broken, cause)
    }
}

/// What the ends gave, by role.
pub struct Performance {
    pub verdicts: Vec<Verdict>,
    pub log: String,
    pub seconds: f64,
}

/// Kinds of trouble. The later explains the earlier: an end fails because its peer died.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Failed,
    Skipped,
    Died,
}

struct Player<'a> {
    part: &'a Part<'a>,
    /// `None` once it is lost.
    link: Option<Link>,
    working: bool,
    last_heard: Option<Instant>,
    verdict: Option<Verdict>,
    log: Vec<u8>,
}

struct Stage<'a> {
    players: Vec<Player<'a>>,
    started: Instant,
    /// The trouble that best explains the rest, and when the first came.
    trouble: Option<(Kind, String, Instant)>,
    stopped: Option<Instant>,
}

/// Runs `parts`, whose place in the list is their role, until all their workers are gone.
pub fn conduct(pool: &Pool, parts: &[Part]) -> Result<Performance, Trouble> {
    let mut players = Vec::new();
    for part in parts {
        let link = Some(pool.take(part.node, part.gilboa)?);
        players.push(Player {
            part,
            link,
            working: true,
            last_heard: None,
            verdict: None,
            log: Vec::new(),
        });
    }
    let mut stage = Stage { players, started: Instant::now(), trouble: None, stopped: None };
    for player in &mut stage.players {
        player.send(&Message::Start(player.part.job.clone()));
    }
    while stage.players.iter().any(|player| player.working) {
        let links =
            stage.players.iter().filter(|player| player.working).flat_map(|player| &player.link);
        system::wait_readable(links.flat_map(Link::descriptors), WATCH_INTERVAL);
        (0..parts.len()).for_each(|role| stage.listen(role));
        stage.watch();
    }
    let seconds = stage.started.elapsed().as_secs_f64();
    let (mut verdicts, mut log) = (Vec::new(), String::new());
    for Player { part, link, verdict, log: printed, .. } in stage.players {
        link.into_iter().for_each(|link| pool.put(part.node, part.gilboa, link));
        verdicts.extend(verdict);
        if !printed.is_empty() {
            log +=
                &format!("--- {}\n{}\n", part.name, String::from_utf8_lossy(&printed).trim_end());
        }
    }
    match stage.trouble {
        None => Ok(Performance { verdicts, log, seconds }),
        Some((Kind::Skipped, reason, _)) => Err(Trouble::new(Outcome::Skipped, reason)),
        Some((_, cause, _)) => Err(Trouble { outcome: Outcome::Failed, cause, log }),
    }
}

impl Player<'_> {
    fn send(&mut self, message: &Message) {
        self.link.iter_mut().for_each(|link| link.send(message));
    }
}

impl Stage<'_> {
    fn blame(&mut self, kind: Kind, cause: String) {
        match &mut self.trouble {
            None => self.trouble = Some((kind, cause, Instant::now())),
            // What happens once the ends have been told to stop is the runner's doing.
            Some(known) if kind > known.0 && self.stopped.is_none() => {
                *known = (kind, cause, known.2)
            }
            Some(_) => {}
        }
    }

    fn listen(&mut self, role: usize) {
        self.players[role].link.iter_mut().for_each(Link::fill);
        while self.players[role].working {
            let player = &mut self.players[role];
            match player.link.as_mut().map_or(Ok(None), Link::next) {
                Ok(None) => return,
                Ok(Some(message)) => self.handle(role, message),
                Err(how) => {
                    (player.link, player.working) = (None, false);
                    let cause = format!("{} {how}", player.part.name);
                    self.blame(Kind::Died, cause);
                }
            }
        }
    }

    fn handle(&mut self, role: usize, message: Message) {
        let player = &mut self.players[role];
        let name = &player.part.name;
        if let Message::Log(bytes) = &message {
            // Printing is no sign of progress.
            player.log.extend(bytes);
            return keep_last(&mut player.log, LOG_BYTES);
        }
        player.last_heard = Some(Instant::now());
        match message {
            Message::Peer(to, bytes) => {
                if let Some(peer) = self.players.get_mut(usize::from(to)) {
                    peer.send(&Message::Peer(role as u8, bytes));
                }
            }
            Message::Done(verdict) => match player.verdict.insert(verdict).clone() {
                Verdict::Failed(cause) => self.blame(Kind::Failed, format!("{name}: {cause}")),
                Verdict::Skipped(reason) => self.blame(Kind::Skipped, reason),
                Verdict::Passed(..) | Verdict::Surveyed(_) => {}
            },
            Message::Gone(how) => {
                player.working = false;
                let silent = player.verdict.is_none().then(|| "ended without a result".into());
                if let Some(how) = how.or(silent) {
                    self.blame(Kind::Died, format!("{name} {how}"));
                }
            }
            Message::Pulse | Message::Log(_) | Message::Start(_) | Message::Stop => {}
        }
    }

    /// Finds hung ends, and stops all once there is trouble.
    fn watch(&mut self) {
        if let Some(stopped) = self.stopped {
            let stuck = |player: &&mut Player| player.working && stopped.elapsed() > STOPPING_TIME;
            for player in self.players.iter_mut().filter(stuck) {
                (player.link, player.working) = (None, false);
            }
            return;
        }
        let hung = self.players.iter().filter(|player| player.working).find_map(|player| {
            let timeout = Duration::from_secs(player.part.job.timeout.into());
            let (since, limit) = match player.last_heard {
                Some(last) => (last, timeout),
                None => (self.started, timeout.max(MIN_STARTING_TIME)),
            };
            let name = &player.part.name;
            (since.elapsed() > limit).then(|| format!("{name} hung: no sign of life for {limit:?}"))
        });
        if let Some(cause) = hung {
            self.blame(Kind::Died, cause);
        } else if system::interrupted() {
            self.blame(Kind::Skipped, "the run was interrupted".into());
        }
        if self
            .trouble
            .as_ref()
            .is_some_and(|(kind, _, at)| *kind > Kind::Failed || at.elapsed() > GRACE)
        {
            self.stopped = Some(Instant::now());
            self.players.iter_mut().for_each(|player| player.send(&Message::Stop));
        }
    }
}

//! The `lab` command.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use gilboa_lab::input;
use gilboa_lab::input::nodes::Nodes;
use gilboa_lab::input::plan::Plan;
use gilboa_lab::report::{self, Digest, terminal};
use gilboa_lab::results::history::History;
use gilboa_lab::results::record::{Outcome, Run};
use gilboa_lab::runner::{self, Candidate, Launcher, Progress, Setup};
use gilboa_sim_engine::Model;
use gilboa_sim_wire::{CARD_VARIABLE, DIRECTORY_VARIABLE};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run a plan, add it to the history, and write junit.xml and report.html
    #[command(
        after_help = "Exit status: 0 passed, 1 a test failed, 2 the set-up is broken, 3 a regression."
    )]
    Run(RunArgs),
    /// Check a plan and print it in full, without running it
    Plan(PlanArgs),
    /// Write junit.xml and report.html again from the history
    Report(Out),
    /// Serve a runner on standard input and output
    #[command(hide = true)]
    End,
    /// Run one end of one test
    #[command(hide = true)]
    Worker { test: Option<String> },
}

#[derive(clap::Args)]
struct Out {
    /// The folder for the history, junit.xml and report.html
    #[arg(long, value_name = "DIR", default_value = "lab-results")]
    out: PathBuf,
}

#[derive(clap::Args)]
struct PlanArgs {
    /// A TOML file that chooses the matrix
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// Start from the short plan: one word size, few sizes and iterations
    #[arg(long)]
    quick: bool,
    /// The nodes, as a,b or a Slurm list such as n[01-04] [default: this host]
    #[arg(long, value_name = "LIST", value_parser = Nodes::from_list)]
    nodes: Option<Nodes>,
    /// Take the nodes from an MPI host file
    #[arg(long, value_name = "FILE", conflicts_with = "nodes")]
    hostfile: Option<PathBuf>,
}

#[derive(clap::Args)]
struct RunArgs {
    #[command(flatten)]
    plan: PlanArgs,
    #[command(flatten)]
    out: Out,
    /// Use simulated cards of this kind
    #[arg(long, value_name = "CARD")]
    sim: Option<Model>,
    /// Put the simulated cards under the real kernel drivers, in a virtual machine
    #[arg(long, requires = "sim")]
    vm: bool,
    /// How to reach the nodes [default: srun in a Slurm allocation, else ssh]
    #[arg(long)]
    launcher: Option<Via>,
    /// A configuration file for ssh, in place of your own
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// The gilboa command on the nodes [default: gilboa; on this host, this one]
    #[arg(long, value_name = "PATH")]
    gilboa: Option<String>,
    /// The 32-bit gilboa command on the nodes [default: gilboa32, where there is one]
    #[arg(long, value_name = "PATH")]
    gilboa32: Option<String>,
    /// This is the copy that runs under `gilboa run --sim`
    #[arg(long, hide = true)]
    inside: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Via {
    Ssh,
    Srun,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let outcome = match args.action {
        Action::Run(args) => run(args),
        Action::Plan(args) => {
            args.resolve().map(|plan| print(&plan.to_string())).map(|()| Outcome::Passed)
        }
        Action::Report(Out { out }) => write_reports_again(&out).map(|()| Outcome::Passed),
        Action::End => gilboa_lab::serve_runner().map(|()| Outcome::Passed),
        Action::Worker { .. } => gilboa_lab::work(simulated_card()).map(|()| Outcome::Passed),
    };
    Ok(ExitCode::from(match outcome.unwrap_or_else(|error| complain(&error)) {
        Outcome::Passed => 0,
        Outcome::Failed => 1,
        Outcome::Broken | Outcome::Skipped => 2,
        Outcome::Regressed => 3,
    }))
}

fn complain(error: &anyhow::Error) -> Outcome {
    warn(&format!("gilboa: {error:#}\n"));
    Outcome::Broken
}

/// A closed pipe or a lost terminal must not cost a night's results, so neither of these fails.
fn print(text: &str) {
    io::stdout().write_all(text.as_bytes()).ok();
}

fn warn(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

/// The simulated card that this process sees. In the virtual machine there is no fabric to join.
fn simulated_card() -> Option<String> {
    let card = env::var(CARD_VARIABLE).ok()?;
    Some(if env::var_os(DIRECTORY_VARIABLE).is_some() { card } else { format!("{card} --vm") })
}

impl PlanArgs {
    fn resolve(&self) -> Result<Plan> {
        let mut plan = if self.quick { Plan::quick() } else { Plan::full() };
        if let Some(path) = &self.plan {
            plan = input::read(path, |bytes| plan.with_file(bytes))?;
        }
        if let Some(path) = &self.hostfile {
            plan.nodes = input::read(path, Nodes::from_host_file)?;
        }
        plan.nodes = self.nodes.clone().unwrap_or(plan.nodes);
        Ok(plan)
    }
}

impl RunArgs {
    fn setup(&self, plan: &Plan) -> Result<Setup> {
        let local = plan.nodes.names().is_empty();
        let in_allocation = env::var_os("SLURM_JOB_ID").is_some() && self.ssh_config.is_none();
        ensure!(
            !local || self.launcher.is_none(),
            "--launcher needs nodes: add --nodes or --hostfile"
        );
        ensure!(local || !self.vm, "--vm runs on this host alone: name no nodes");
        let launcher =
            match self.launcher.unwrap_or(if in_allocation { Via::Srun } else { Via::Ssh }) {
                _ if local => Launcher::Local,
                Via::Ssh => Launcher::Ssh(self.ssh_config.clone()),
                Via::Srun => Launcher::Srun,
            };
        let gilboa = match &self.gilboa {
            Some(command) => command.clone(),
            None if local => {
                env::current_exe()?.to_str().context("gilboa's path is not UTF-8")?.into()
            }
            None => "gilboa".into(),
        };
        let gilboa32 = Candidate {
            command: self.gilboa32.clone().unwrap_or("gilboa32".into()),
            required: self.gilboa32.is_some(),
        };
        let candidates = vec![Candidate { command: gilboa, required: true }, gilboa32];
        let fabric = env::var(DIRECTORY_VARIABLE).ok();
        Ok(Setup { launcher, candidates, fabric, probes: self.sim.is_none() })
    }
}

fn run(args: RunArgs) -> Result<Outcome> {
    if let Some(card) = args.sim.filter(|_| !args.inside) {
        // A plan on a pipe can be read only once, so only the copy reads it.
        ensure!(
            !args.vm || args.plan.nodes.is_none(),
            "--vm runs on this host alone: name no nodes"
        );
        return Err(start_again_on(card, args.vm));
    }
    let plan = args.plan.resolve()?;
    let (setup, out) = (args.setup(&plan)?, &args.out.out);
    let history = History::in_folder(out);
    history.prepare()?;
    let past = Digest::of(&history)?;
    past.warnings.iter().for_each(|warning| warn(&format!("gilboa: {warning}\n")));
    let run = runner::run(&plan, setup, &past.trends, &show)?;
    if io::stderr().is_terminal() {
        warn(CLEAR_LINE);
    }
    print(&terminal::summary(&run));
    let saved =
        save(out, &history, &run).map_or_else(|error| complain(&error), |()| Outcome::Passed);
    Ok(run.outcome().max(saved))
}

/// Becomes the same command under `gilboa run --sim`. Returns only if it cannot.
fn start_again_on(card: Model, vm: bool) -> anyhow::Error {
    let error = env::current_exe().map_or_else(
        |error| error,
        |gilboa| {
            let mut command = Command::new(&gilboa);
            command.args(["run", "--stock", "--sim", &card.to_string()]).args(vm.then_some("--vm"));
            command.arg("--").arg(gilboa).args(env::args_os().skip(1)).arg("--inside").exec()
        },
    );
    anyhow!(error).context("cannot start the simulator")
}

const CLEAR_LINE: &str = "\r\x1b[K";

/// A line for each cell; on a terminal only the bad ones stay.
fn show(progress: Progress) {
    let line = terminal::progress(&progress);
    warn(&match io::stderr().is_terminal() {
        false => format!("{line}\n"),
        true if progress.cell.outcome.is_bad() => format!("{CLEAR_LINE}{line}\n"),
        true => format!("{CLEAR_LINE}{line:.78}"),
    });
}

fn save(out: &Path, history: &History, run: &Run) -> Result<()> {
    let (appended, junit) = (history.append(run), report::write_junit(out, run));
    appended.and(junit)?;
    // Read afresh: another run may have finished meanwhile.
    report::write_page(out, &Digest::of(history)?)?;
    print(&format!("Report: {}\n", out.join("report.html").display()));
    Ok(())
}

fn write_reports_again(out: &Path) -> Result<()> {
    let digest = Digest::of(&History::in_folder(out))?;
    digest.warnings.iter().for_each(|warning| warn(&format!("gilboa: {warning}\n")));
    report::write_junit(out, digest.last_run().context("the history has no run")?)?;
    report::write_page(out, &digest)
}

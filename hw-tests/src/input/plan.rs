//! The plan: which cells of the matrix run, and how hard.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Range, RangeInclusive};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::nodes::Nodes;
use super::{LineError, decode};
use crate::protocol::Effort;
use crate::results::record::Provider;
use crate::suite::{self, Test};

const KEYS: &str = "nodes, ports, gid-index, providers, word-sizes, tests, skip, sizes, \
                    iterations, soak and timeout";
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const MAX_SIZES: usize = 256;
/// The key of [`Plan::ports`] that stands for every node.
const EVERY_NODE: &str = "*";
/// The quick plan leaves these out: perftest spends most of a second finding the CPU's clock rate.
const SLOW_TESTS: [&str; 2] = ["tools/ib_*", "conformance/counter-wrap"];

/// A card, and perhaps one of its ports: `mlx4_0:2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    /// The device's name, in lower case.
    pub device: String,
    /// `None` for the first active one.
    pub port: Option<u8>,
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// What to run.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Empty for this host.
    pub nodes: Nodes,
    /// Each is tried on each side.
    pub providers: Vec<Provider>,
    /// Each is tried on each side.
    pub word_sizes: Vec<u8>,
    /// Seconds without progress after which an end has hung.
    pub timeout: u32,
    pub(crate) ports: BTreeMap<String, Vec<PortName>>,
    pub(crate) gid_index: u8,
    pub(crate) tests: Vec<&'static Test>,
    pub(crate) effort: Effort,
}

impl Plan {
    /// The whole matrix.
    pub fn full() -> Self {
        Self {
            nodes: Nodes::default(),
            providers: vec![Provider::Gilboa, Provider::Stock],
            word_sizes: vec![64, 32],
            timeout: 60,
            ports: BTreeMap::new(),
            gid_index: 0,
            tests: suite::TESTS.iter().collect(),
            effort: Effort {
                sizes: (0..=20).map(|power| 1 << power).collect(),
                iterations: 1000,
                soak: 100_000,
            },
        }
    }

    /// This build's word size alone, with few sizes and iterations.
    pub fn quick() -> Self {
        let mut plan = Self::full();
        plan.word_sizes = vec![usize::BITS as u8];
        plan.tests.retain(|test| !SLOW_TESTS.iter().any(|pattern| matches(pattern, test.name)));
        plan.effort = Effort { sizes: vec![1, 64, 4096, 65536], iterations: 30, soak: 1000 };
        plan
    }

    /// This plan, changed by whatever the TOML file in `bytes` sets.
    pub fn with_file(&self, bytes: &[u8]) -> Result<Self, LineError> {
        let text = decode(bytes);
        let at = |(span, message): Mistake| LineError {
            line: 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count(),
            message,
        };
        let table = DeTable::parse(&text)
            .map_err(|error| at((error.span().unwrap_or(0..0), error.message().into())))?;
        let mut plan = self.clone();
        let mut settings = BTreeMap::new();
        for (key, value) in table.get_ref() {
            let name = key.get_ref().to_ascii_lowercase().replace('_', "-");
            if settings.insert(name.clone(), (key.span(), value)).is_some() {
                return Err(at((key.span(), format!("{name} is set twice"))));
            }
        }
        let skip = settings.remove("skip");
        for (name, (span, value)) in settings {
            plan.set(&name, span, value).map_err(at)?;
        }
        if let Some((span, value)) = skip {
            let skipped = tests_named(value).map_err(at)?;
            plan.tests.retain(|test| !skipped.contains(test));
            if plan.tests.is_empty() {
                return Err(at((span, "this skips every test".into())));
            }
        }
        Ok(plan)
    }

    fn set(&mut self, key: &str, key_span: Range<usize>, value: &Value) -> Result<(), Mistake> {
        match key {
            "nodes" => {
                self.nodes = Nodes::default();
                for item in items(value) {
                    self.nodes.add_list(text(item)?).map_err(|cause| (item.span(), cause))?;
                }
            }
            "ports" => self.ports = ports(value)?,
            "gid-index" => self.gid_index = number(value, 0..=255)? as u8,
            "providers" => self.providers = each_once(value, provider)?,
            "word-sizes" => {
                self.word_sizes = each_once(value, word_size)?;
                self.word_sizes.reverse();
            }
            "tests" => {
                self.tests = tests_named(value)?;
                if self.tests.is_empty() {
                    return Err((value.span(), "this runs no test".into()));
                }
            }
            "sizes" => {
                self.effort.sizes = each_once(value, message_size)?;
                if self.effort.sizes.len() > MAX_SIZES {
                    return Err((value.span(), format!("give at most {MAX_SIZES} sizes")));
                }
            }
            "iterations" => self.effort.iterations = number(value, 10..=1_000_000)? as u32,
            "soak" => self.effort.soak = number(value, 1..=1 << 48)?,
            "timeout" => self.timeout = number(value, 2..=86_400)? as u32,
            _ => return Err((key_span, format!("{key:?} is not a setting; they are {KEYS}"))),
        }
        Ok(())
    }

    /// The ports that the plan names for `node`; none leaves the choice open.
    pub(crate) fn ports_of(&self, node: &str) -> &[PortName] {
        let named = self.ports.get(&node.to_ascii_lowercase());
        named.or(self.ports.get(EVERY_NODE)).map_or(&[], Vec::as_slice)
    }

    /// A node that has ports in the plan but is none of `nodes`.
    pub(crate) fn stray_node(&self, nodes: &[String]) -> Option<&String> {
        let takes_part = |name: &str| nodes.iter().any(|node| node.eq_ignore_ascii_case(name));
        self.ports.keys().find(|name| *name != EVERY_NODE && !takes_part(name))
    }
}

/// Prints the plan as a file that gives this plan.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn quoted<T: ToString>(items: &[T]) -> Vec<String> {
            items.iter().map(T::to_string).collect()
        }
        writeln!(f, "nodes = {:?}", self.nodes.names())?;
        writeln!(f, "providers = {:?}", quoted(&self.providers))?;
        writeln!(f, "word-sizes = {:?}", self.word_sizes)?;
        writeln!(f, "sizes = {:?}", self.effort.sizes)?;
        writeln!(f, "iterations = {}\nsoak = {}", self.effort.iterations, self.effort.soak)?;
        writeln!(f, "timeout = {}\ngid-index = {}", self.timeout, self.gid_index)?;
        writeln!(f, "tests = {:#?}", self.tests.iter().map(|test| test.name).collect::<Vec<_>>())?;
        if !self.ports.is_empty() {
            writeln!(f, "\n[ports]")?;
        }
        self.ports
            .iter()
            .try_for_each(|(node, ports)| writeln!(f, "{node:?} = {:?}", quoted(ports)))
    }
}

type Value<'a> = Spanned<DeValue<'a>>;
type Mistake = (Range<usize>, String);

/// The items of a list; a lone value is a list of one.
fn items<'a>(value: &'a Value<'a>) -> Vec<&'a Value<'a>> {
    value.get_ref().as_array().map_or_else(|| vec![value], |array| array.iter().collect())
}

/// The items of a list that may not be empty, sorted.
fn each_once<T: Ord>(
    value: &Value,
    read: fn(&Value) -> Result<T, Mistake>,
) -> Result<Vec<T>, Mistake> {
    let set = items(value).into_iter().map(read).collect::<Result<BTreeSet<T>, _>>()?;
    if set.is_empty() {
        return Err((value.span(), "this list is empty".into()));
    }
    Ok(set.into_iter().collect())
}

fn text<'a>(value: &'a Value) -> Result<&'a str, Mistake> {
    let wrong =
        || (value.span(), format!("expected a string, found {}", value.get_ref().type_str()));
    value.get_ref().as_str().map(str::trim).ok_or_else(wrong)
}

fn number(value: &Value, range: RangeInclusive<u64>) -> Result<u64, Mistake> {
    let number = match value.get_ref() {
        DeValue::Integer(integer) => u64::from_str_radix(integer.as_str(), integer.radix()).ok(),
        DeValue::String(digits) => digits.trim().parse().ok(),
        _ => None,
    };
    number.filter(|number| range.contains(number)).ok_or_else(|| {
        (value.span(), format!("expected a whole number from {} to {}", range.start(), range.end()))
    })
}

fn provider(value: &Value) -> Result<Provider, Mistake> {
    match text(value)?.to_ascii_lowercase().as_str() {
        "gilboa" => Ok(Provider::Gilboa),
        "stock" => Ok(Provider::Stock),
        other => Err((value.span(), format!("{other:?} is not a provider: use gilboa or stock"))),
    }
}

fn word_size(value: &Value) -> Result<u8, Mistake> {
    match number(value, 32..=64) {
        Ok(bits @ (32 | 64)) => Ok(bits as u8),
        _ => Err((value.span(), "a word size is 32 or 64".into())),
    }
}

fn message_size(value: &Value) -> Result<u32, Mistake> {
    let Ok(text) = text(value) else {
        return number(value, 1..=MAX_MESSAGE_BYTES).map(|bytes| bytes as u32);
    };
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let scale = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        _ => None,
    };
    scale
        .and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale))
        .filter(|bytes| (1..=MAX_MESSAGE_BYTES).contains(bytes))
        .map(|bytes| bytes as u32)
        .ok_or_else(|| (value.span(), format!("{text:?} is not a size from 1 to \"64M\"")))
}

fn ports(value: &Value) -> Result<BTreeMap<String, Vec<PortName>>, Mistake> {
    let list = |value| items(value).into_iter().map(port_name).collect::<Result<Vec<_>, _>>();
    let Some(table) = value.get_ref().as_table() else {
        return Ok([(EVERY_NODE.into(), list(value)?)].into());
    };
    let mut ports = BTreeMap::new();
    for (key, value) in table {
        let names = key.get_ref().to_ascii_lowercase();
        if value.get_ref().is_table() {
            return Err((key.span(), "put a node name with dots in quotes".into()));
        }
        if names == EVERY_NODE {
            ports.insert(names, list(value)?);
            continue;
        }
        for node in Nodes::from_list(&names).map_err(|cause| (key.span(), cause))?.names() {
            ports.insert(node.clone(), list(value)?);
        }
    }
    Ok(ports)
}

fn port_name(value: &Value) -> Result<PortName, Mistake> {
    let name = text(value)?;
    let (device, port) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b.parse())));
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    match port.transpose() {
        Ok(port) if port != Some(0) && !device.is_empty() && device.bytes().all(plain) => {
            Ok(PortName { device: device.to_ascii_lowercase(), port })
        }
        _ => Err((value.span(), format!("{name:?} is not a port such as \"mlx4_0:1\""))),
    }
}

/// The tests that any pattern of the list matches, in the suite's order.
fn tests_named(value: &Value) -> Result<Vec<&'static Test>, Mistake> {
    let mut patterns = Vec::new();
    for item in items(value) {
        let pattern = text(item)?.to_ascii_lowercase();
        if !suite::TESTS.iter().any(|test| matches(&pattern, test.name)) {
            let cause = format!("no test matches {pattern:?}; `gilboa lab plan` lists them");
            return Err((item.span(), cause));
        }
        patterns.push(pattern);
    }
    let wanted = |test: &&Test| patterns.iter().any(|pattern| matches(pattern, test.name));
    Ok(suite::TESTS.iter().filter(wanted).collect())
}

/// Whether `pattern`, in which `*` is any text, fits `group/test`, `group` or `test`.
fn matches(pattern: &str, name: &str) -> bool {
    let fits = |name: &str| {
        let mut pieces = pattern.split('*');
        let Some(mut rest) = pieces.next().and_then(|first| name.strip_prefix(first)) else {
            return false;
        };
        let Some(last) = pieces.next_back() else { return rest.is_empty() };
        pieces.all(|piece| rest.split_once(piece).map(|(_, after)| rest = after).is_some())
            && rest.ends_with(last)
    };
    fits(name) || name.split('/').any(fits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::saved_forms;

    const FILE: &str = r#"# nightly
nodes = "n[1-2]"
providers = "stock"
word_sizes = [32, "64"]
tests = ["sweep/send-*", "rc-send"]
skip = "*-events"
sizes = ["4 KiB", 1, "1m"]
iterations = 5_000

[ports]
n1 = "mlx4_0:2"
"*" = ["mthca0"]
"#;

    #[test]
    fn a_plan_reads_alike_however_saved() {
        let plan = Plan::full().with_file(FILE.as_bytes()).unwrap();
        let tests: Vec<_> = plan.tests.iter().map(|test| test.name).collect();
        let sweeps = ["send-buffer", "send-cq", "send-imm-buffer", "send-imm-cq"];
        assert_eq!(tests[0], "conformance/rc-send");
        assert_eq!(tests[1..], sweeps.map(|name| format!("sweep/{name}")));
        assert_eq!(plan.nodes.names(), ["n1", "n2"]);
        assert_eq!(
            (&plan.providers[..], &plan.word_sizes[..]),
            (&[Provider::Stock][..], &[64, 32][..])
        );
        assert_eq!(
            (&plan.effort.sizes[..], plan.effort.iterations),
            (&[1, 4096, 1 << 20][..], 5000)
        );
        assert_eq!(plan.ports_of("N1")[0].to_string(), "mlx4_0:2");
        assert_eq!(plan.ports_of("n2")[0].to_string(), "mthca0");
        for bytes in saved_forms(FILE) {
            assert_eq!(Plan::full().with_file(&bytes).as_ref(), Ok(&plan), "{bytes:?}");
        }
    }

    #[test]
    fn a_printed_plan_reads_back() {
        for plan in [Plan::quick(), Plan::full().with_file(FILE.as_bytes()).unwrap()] {
            assert_eq!(Plan::full().with_file(plan.to_string().as_bytes()), Ok(plan));
        }
    }

    #[test]
    fn an_error_in_a_plan_has_its_line() {
        for (file, line, cause) in [
            ("soak = 1\r\n\r\nprovider = 'stock'", 3, "not a setting"),
            ("tests = [\n'sweep',\n'swep',\n]", 3, "no test matches \"swep\""),
            ("\ntests = []", 2, "runs no test"),
            ("\nskip = '*'", 2, "skips every test"),
            ("\nproviders = [stock]", 2, "quot"),
            ("word-sizes = 48", 1, "32 or 64"),
            ("sizes = []", 1, "empty"),
            ("sizes = ['1.5K']", 1, "not a size"),
            ("iterations = -1", 1, "from 10 to"),
            ("SOAK = 1\nsoak = 2", 2, "twice"),
            ("[ports]\na.b = 'mlx4_0'", 2, "in quotes"),
            ("[ports]\na = 'mlx4_0'\nsoak = 5", 3, "expected a string"),
            ("ports = 'mlx4_0:0'", 1, "not a port"),
        ] {
            let error = Plan::full().with_file(file.as_bytes()).unwrap_err();
            assert!(error.line == line && error.message.contains(cause), "{file}: {error}");
        }
    }
}

//! The cards' part of `/sys` and `/dev`, as files under the fabric's directory.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use gilboa_sim_engine::{Family, PCI_VENDOR, Profile, node_guid};
use gilboa_sim_wire::{CARD, INTERFACES};
use gilboa_uverbs_abi::{ABI_VERSION, cm, port_state};
use zerocopy::IntoBytes;

use crate::device::{Driver, FIRST_MINOR, MAJOR};
use crate::kernel::Kernel;
use crate::report::say;

/// Large enough for RoCE to use the card's largest path MTU.
pub const ETHERNET_MTU: u32 = 9000;

#[derive(PartialEq)]
enum Node {
    Text(String),
    /// A symbolic link to this path of the tree, or of the host if it starts with a slash.
    Link(String),
}

/// What each path should hold.
#[derive(Default)]
struct Plan(HashMap<String, Node>);

impl Plan {
    fn texts<const N: usize>(&mut self, directory: &str, files: [(&str, String); N]) {
        self.0.extend(files.map(|(name, text)| (format!("{directory}/{name}"), Node::Text(text))));
    }

    fn link(&mut self, path: String, target: &str) {
        self.0.insert(path, Node::Link(target.to_owned()));
    }
}

/// The files as they now are.
pub struct Tree {
    root: PathBuf,
    written: Plan,
}

impl Tree {
    fn update(&mut self, plan: Plan) -> io::Result<()> {
        for path in self.written.0.keys().filter(|&path| !plan.0.contains_key(path)) {
            fs::remove_file(self.root.join(path))?;
        }
        // Most files are the empty entries of GID and P_Key tables; those can be one file.
        let mut first_with: HashMap<&str, PathBuf> = HashMap::new();
        for (name, node) in
            plan.0.iter().filter(|&(path, node)| self.written.0.get(path) != Some(node))
        {
            let path = self.root.join(name);
            let parent = path.parent().unwrap_or(&self.root);
            if !parent.exists() {
                DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
            }
            match node {
                Node::Link(target) if target.starts_with('/') => symlink(target, path)?,
                Node::Link(target) => {
                    symlink("../".repeat(name.matches('/').count()) + target, path)?
                }
                Node::Text(text) => {
                    if first_with
                        .get(text.as_str())
                        .is_none_or(|first| fs::hard_link(first, &path).is_err())
                    {
                        replace(&path, format!("{text}\n").as_bytes())?;
                        first_with.insert(text, path);
                    }
                }
            }
        }
        self.written = plan;
        Ok(())
    }
}

/// Writes a read-only file that no reader sees half made.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::with_prefix_in(".", path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(0o444))?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

pub fn firmware_version(profile: &Profile) -> String {
    profile.firmware.map(|part| part.to_string()).join(".")
}

/// Bytes in groups of `group`, as sysfs writes GUIDs, GIDs and Ethernet addresses.
fn colon_separated(bytes: &[u8], group: usize) -> String {
    bytes.chunks(group).map(crate::uverbs::hexadecimal).collect::<Vec<_>>().join(":")
}

impl Kernel {
    pub(crate) fn plant_tree(&mut self, root: &Path) -> io::Result<()> {
        let interfaces: Vec<_> =
            self.interfaces().iter().map(|interface| interface.to_wire()).collect();
        replace(&root.join(INTERFACES), interfaces.as_bytes())?;
        replace(&root.join(CARD), self.options.cards.model.name().as_bytes())?;
        let mut tree = Tree { root: root.to_owned(), written: Plan::default() };
        tree.update(self.plan())?;
        self.tree = Some(tree);
        Ok(())
    }

    /// Brings the tree up to date after a port or a device has changed.
    pub(crate) fn refresh_tree(&mut self) {
        let plan = self.plan();
        if let Some(Err(error)) = self.tree.as_mut().map(|tree| tree.update(plan)) {
            say(&format!("cannot update the simulated sysfs: {error}"));
        }
    }

    fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        plan.texts("sys/class/infiniband_verbs", [("abi_version", ABI_VERSION.to_string())]);
        plan.texts("sys/class/misc/rdma_cm", [("abi_version", cm::ABI_VERSION.to_string())]);
        plan.link(format!("dev/infiniband/{}", crate::cm::NAME), "/dev/null");
        let drivers: &[&str] = if self.profile.family == Family::ConnectX {
            &["mlx4_core", "mlx4_ib"]
        } else {
            &["ib_mthca"]
        };
        for module in drivers.iter().chain(&["ib_core", "ib_uverbs", "rdma_cm", "rdma_ucm"]) {
            plan.texts(&format!("sys/module/{module}"), [("initstate", "live".into())]);
        }
        for card in self.present_cards() {
            let function = self.plan_pci_function(&mut plan, card);
            self.plan_device(&mut plan, card, &function);
        }
        plan
    }

    /// Plans a card's PCI directory, in a domain that no host has, and returns its path.
    fn plan_pci_function(&self, plan: &mut Plan, card: usize) -> String {
        let address = format!("15b3:{:02x}:00.0", card + 1);
        let function = format!("sys/devices/pci15b3:00/{address}");
        let (vendor, device) = (PCI_VENDOR, self.profile.pci_device);
        let (class, subclass) = if self.profile.ethernet { (0x02, 0x00) } else { (0x0c, 0x06) };
        let ids = format!("v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}");
        plan.texts(
            &function,
            [
                ("vendor", format!("{vendor:#06x}")),
                ("device", format!("{device:#06x}")),
                ("revision", format!("{:#04x}", self.profile.revision)),
                ("class", format!("0x{class:02x}{subclass:02x}00")),
                ("modalias", format!("pci:{ids}bc{class:02X}sc{subclass:02X}i00")),
                ("numa_node", "-1".into()),
            ],
        );
        let driver = format!("sys/bus/pci/drivers/{}", Driver::of(&self.profile).module);
        plan.link(format!("{function}/driver"), &driver);
        plan.link(format!("{driver}/{address}"), &function);
        plan.link(format!("sys/bus/pci/devices/{address}"), &function);
        for interface in self.interfaces().iter().filter(|interface| interface.card == card) {
            let directory = format!("{function}/net/{}", interface.name);
            plan.texts(
                &directory,
                [
                    ("address", colon_separated(&interface.mac, 1)),
                    ("ifindex", interface.index.to_string()),
                    ("mtu", ETHERNET_MTU.to_string()),
                    ("operstate", if interface.is_up { "up" } else { "down" }.into()),
                    ("type", libc::ARPHRD_ETHER.to_string()),
                ],
            );
            plan.link(format!("sys/class/net/{}", interface.name), &directory);
        }
        function
    }

    fn plan_device(&self, plan: &mut Plan, card: usize, function: &str) {
        let (name, profile) = (&self.devices[card].name, &self.profile);
        let verbs = format!("{function}/infiniband_verbs/uverbs{card}");
        plan.texts(
            &verbs,
            [
                ("ibdev", name.clone()),
                ("abi_version", Driver::of(profile).abi_version.to_string()),
                ("dev", format!("{MAJOR}:{}", FIRST_MINOR as usize + card)),
            ],
        );
        plan.link(format!("{verbs}/device"), function);
        plan.link(format!("sys/class/infiniband_verbs/uverbs{card}"), &verbs);
        // Opening it goes to the fabric; this shows a character device to those who only look.
        plan.link(format!("dev/infiniband/uverbs{card}"), "/dev/null");

        let device = format!("{function}/infiniband/{name}");
        let guid = colon_separated(&node_guid(card).to_be_bytes(), 2);
        let kind = match profile.pci_device {
            0x5a44 => "MT23108".into(),
            0x6278 => "MT25208 (MT23108 compat mode)".into(),
            0x6282 => "MT25208".into(),
            id => format!("MT{id}"),
        };
        plan.texts(
            &device,
            [
                ("node_type", "1: CA".into()),
                ("node_guid", guid.clone()),
                ("sys_image_guid", guid),
                ("node_desc", format!("simulated {}", self.options.cards.model)),
                ("fw_ver", firmware_version(profile)),
                ("hw_rev", format!("{:x}", profile.revision)),
                ("hca_type", kind),
                ("board_id", profile.board.into()),
            ],
        );
        plan.link(format!("{device}/device"), function);
        plan.link(format!("sys/class/infiniband/{name}"), &device);
        for port in 1..=profile.ports {
            self.plan_port(plan, card, port, &format!("{device}/ports/{port}"));
        }
    }

    fn plan_port(&self, plan: &mut Plan, card: usize, number: u8, directory: &str) {
        let (Some(port), Ok(attributes)) =
            (self.fabric.port(card, number), self.describe_port(card, number))
        else {
            return;
        };
        let (state, physical) =
            match (attributes.state == port_state::ACTIVE, self.profile.ethernet) {
                (true, _) => ("ACTIVE", "LinkUp"),
                (false, true) => ("DOWN", "Disabled"),
                (false, false) => ("DOWN", "Polling"),
            };
        let rate = match attributes.active_speed {
            1 => "10 Gb/sec (4X SDR)",
            2 => "20 Gb/sec (4X DDR)",
            4 => "40 Gb/sec (4X QDR)",
            _ => "56 Gb/sec (4X FDR)",
        };
        plan.texts(
            directory,
            [
                ("state", format!("{}: {state}", attributes.state)),
                ("phys_state", format!("{}: {physical}", attributes.phys_state)),
                ("lid", format!("{:#x}", attributes.lid)),
                ("lid_mask_count", attributes.lmc.to_string()),
                ("sm_lid", format!("{:#x}", attributes.sm_lid)),
                ("sm_sl", attributes.sm_sl.to_string()),
                ("cap_mask", format!("{:#010x}", attributes.port_cap_flags)),
                ("rate", rate.into()),
                (
                    "link_layer",
                    if self.profile.ethernet { "Ethernet" } else { "InfiniBand" }.into(),
                ),
            ],
        );
        for index in 0..attributes.gid_tbl_len {
            let gid = self.gid(card, number, index).ok().map(|entry| entry.gid);
            plan.texts(
                directory,
                [(&format!("gids/{index}"), colon_separated(&gid.unwrap_or_default(), 2))],
            );
            if let Some(gid) = gid {
                plan.texts(directory, [(&format!("gid_attrs/types/{index}"), "IB/RoCE v1".into())]);
                if let Some(interface) = self.interface_of(card, number, gid) {
                    plan.texts(directory, [(&format!("gid_attrs/ndevs/{index}"), interface.name)]);
                }
            }
        }
        for index in 0..usize::from(attributes.pkey_tbl_len) {
            let pkey = port.pkeys.get(index).copied().unwrap_or(0);
            plan.texts(directory, [(&format!("pkeys/{index}"), format!("{pkey:#06x}"))]);
        }
    }
}

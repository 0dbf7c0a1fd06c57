//! The multicast table: a hash table with chains, which the driver maintains entry by entry.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use gilboa_sim_engine::{Family, Gid};

use super::Card;
use super::command::Status;
use crate::layout::{Field, Layout};

const NEXT: Field = Field::bits(0x00, 6, 26);
const CONNECTX_COUNT: Field = Field::number(0x04);
const GID: usize = 0x10;
const MEMBERS: usize = 0x20;
const MTHCA_VALID: Field = Field::bits(0, 31, 1);

/// The table, and what the engine has been told of it.
#[derive(Default)]
pub struct Groups {
    entries: BTreeMap<u32, Vec<u8>>,
    attached: BTreeSet<(u32, Gid)>,
}

impl Groups {
    /// Notes that the engine has dropped `qp`. The table still lists it.
    pub fn forget(&mut self, qp: u32) {
        self.attached.retain(|&(member, _)| member != qp);
    }
}

impl Card<'_> {
    pub(super) fn hash_group(&self, gid: &[u8]) -> u32 {
        gid[..16].iter().fold(0u32, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into()))
            % self.hash_size()
    }

    pub(super) fn read_group(&self, index: u32) -> Vec<u8> {
        self.state.groups.entries.get(&index).cloned().unwrap_or_else(|| vec![0; self.group_size()])
    }

    pub(super) fn write_group(&mut self, index: u32, entry: &[u8]) -> Result<(), Status> {
        if index >= self.profile.limits.groups {
            return Err(Status::BadParameter);
        }
        self.state.groups.entries.insert(index, entry[..self.group_size()].to_vec());
        self.update_memberships()
    }

    /// Brings the engine into line with the table, for the QPs that it knows.
    pub(super) fn update_memberships(&mut self) -> Result<(), Status> {
        let entries = &self.state.groups.entries;
        // An entry that has left its chain keeps its contents, so only the chains count.
        let chain = |(_, head)| {
            let next =
                |entry: &&Vec<u8>| entries.get(&entry.field(NEXT)).filter(|_| entry.flag(NEXT));
            iter::successors(Some(head), next).take(entries.len())
        };
        let listed =
            entries.range(..self.hash_size()).flat_map(chain).flat_map(|entry| self.members(entry));
        let wanted: BTreeSet<_> =
            listed.filter(|(qp, _)| self.state.qps.contains_key(qp)).collect();
        for (qp, gid) in &self.state.groups.attached - &wanted {
            self.fabric.detach_multicast(self.index, qp, gid)?;
            self.state.groups.attached.remove(&(qp, gid));
        }
        for (qp, gid) in &wanted - &self.state.groups.attached {
            self.fabric.attach_multicast(self.index, qp, gid)?;
            self.state.groups.attached.insert((qp, gid));
        }
        Ok(())
    }

    fn members(&self, entry: &[u8]) -> Vec<(u32, Gid)> {
        let slots = entry[MEMBERS..].chunks(4);
        let count = match self.profile.family {
            Family::Tavor | Family::Arbel => {
                slots.clone().take_while(|slot| slot.flag(MTHCA_VALID)).count()
            }
            Family::ConnectX => entry.field(CONNECTX_COUNT) as usize,
        };
        slots.take(count).map(|slot| (slot.field(Field::number(0)), entry.array(GID))).collect()
    }

    /// The second half of the table holds the chains.
    fn hash_size(&self) -> u32 {
        self.profile.limits.groups / 2
    }

    fn group_size(&self) -> usize {
        MEMBERS + 4 * self.profile.limits.group_members as usize
    }
}

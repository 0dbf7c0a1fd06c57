//! WQE and CQE formats and ring geometry of Tavor, Arbel and ConnectX.

//! Holds the table of requests, doorbells, copies and registrations in `docs/verbs.md`.

mod stand_in {
    use crate::stand_in::between;
    use crate::*;

    const KIB: usize = 1024;
    const BLOCKS: usize = 96;

    /// What both sides spend on one operation. Each figure is the least of eight, which leaves out first uses and credit.
    fn row(operation: &str, from: &str, len: usize) -> String {
        let device = if from.contains("paging") { "ib_odp" } else { "ib" };
        let (mut pair, context) = between([device; 2], "verbs");
        let (ours, theirs) = (region(pair.sender.context(), 2 * LEN), region(&context, 2 * LEN));
        let (key, to, mut least) = (pair.key(&theirs), pair.endpoint, [u64::MAX; 4]);
        let (size, moved) = if operation.contains("batch") { (2 * BLOCKS * len, BLOCKS * len) } else { (len, len) };
        let buffer = |region: &Region, is_heap| -> Buffer {
            if is_heap { vec![0; size].into() } else { region.span(..size).unwrap().into() }
        };
        let mut batch = Batch::new();
        batch.push_strided(0, 0, len, BLOCKS, 2 * len, len as u64);
        for _ in 0..8 {
            let (before, local) = (pair.counters(), buffer(&ours, from.starts_with("Heap")));
            let mut receive = (operation == "Message")
                .then(|| pair.receiver.tag_recv(1, buffer(&theirs, from.to_lowercase().contains("heap"))));
            let mut request = match operation {
                "Message" => pair.sender.tag_send(to, 1, local),
                "Put" => pair.sender.put(to, local, &key, 0),
                "Get" => pair.sender.get(to, local, &key, 0),
                "Put batch" => pair.sender.put_batch(to, local, &key, batch.clone()),
                _ => pair.sender.get_batch(to, local, &key, batch.clone()),
            };
            pair.until(|pair| pair.sender.test(&mut request)).result.unwrap();
            receive.iter_mut().for_each(|receive| pair.until(|pair| pair.receiver.test(receive)).result.unwrap());
            pair.sender.progress();
            let sum = |sides: [uct::DeviceCounters; 2]| {
                let each = sides.map(|own| {
                    [own.sends + own.writes + own.reads + own.atomics, own.doorbells, own.copied, own.registrations]
                });
                [0, 1, 2, 3].map(|column| each[0][column] + each[1][column])
            };
            let (before, after) = (sum(before), sum(pair.counters()));
            least = [0, 1, 2, 3].map(|column| least[column].min(after[column] - before[column]));
            // The send queue is empty for the next.
            let mut flush = pair.sender.flush(to);
            pair.until(|pair| pair.sender.test(&mut flush)).result.unwrap();
        }
        let [requests, doorbells, copied, registrations] = least;
        let size = match len {
            LEN => "1 MiB".to_owned(),
            KIB.. => format!("{} KiB", len / KIB),
            _ => format!("{len} B"),
        };
        let size = if operation.contains("batch") { format!("{BLOCKS} × {size}") } else { size };
        let copies = copied / moved as u64;
        format!("| {operation} | {from} | {size} | {requests} | {doorbells} | {copies} | {registrations} |\n")
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn the_published_counts_hold() {
        let mut table = String::from("|---|---|---|---|---|---|---|\n");
        for (operation, from, lengths) in [
            ("Message", "Regions", &[64, 4 * KIB, 64 * KIB, LEN][..]),
            ("Message", "Region to heap", &[64 * KIB, LEN]),
            ("Message", "Heap", &[64 * KIB, LEN]),
            ("Message", "Heap, paging on demand", &[LEN]),
            ("Put", "Region", &[64, 4 * KIB, LEN]),
            ("Put", "Heap", &[4 * KIB, 64 * KIB, LEN]),
            ("Put", "Heap, paging on demand", &[64 * KIB]),
            ("Get", "Region", &[64, 4 * KIB, LEN]),
            ("Get", "Heap", &[4 * KIB, 64 * KIB, LEN]),
            ("Get", "Heap, paging on demand", &[64 * KIB]),
            ("Put batch", "Region", &[512]),
            ("Get batch", "Region", &[512]),
        ] {
            table.extend(lengths.iter().map(|&len| row(operation, from, len)));
        }
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/verbs.md")).unwrap();
        assert!(page.contains(&format!("{table}\n")), "docs/verbs.md should have this table:\n{table}");
    }
}

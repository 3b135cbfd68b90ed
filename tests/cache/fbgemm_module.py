"""FBGEMM's inference module on the CPU, holding a copy of our tables."""


def fbgemm_module(tables, mode="sum", feature_table_map=None, index_remapping=None):
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

    specs = [
        (
            "",
            table.rows,
            table.dim,
            fbgemm.SparseType(table.row_type),
            fbgemm.EmbeddingLocation.HOST,
        )
        for table in tables
    ]
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        feature_table_map,
        index_remapping=index_remapping
        and [None if rows is None else torch.from_numpy(rows).int() for rows in index_remapping],
        pooling_mode=fbgemm.PoolingMode[mode.upper()],
        device="cpu",
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        output_dtype=fbgemm.SparseType.FP32,
    )
    module.initialize_weights()
    for table, (rows, _) in zip(tables, module.split_embedding_weights(False), strict=True):
        rows.copy_(torch.from_numpy(table.data[:, : rows.shape[1]]))
    return module

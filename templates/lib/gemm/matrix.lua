-- Where a stack of matrices lies in global memory.
local dtype = require "lib.dtype"
local expr = require "lib.expr"

---@class Matrix Planes of [rows, columns] in a tensor or a buffer.
---@field of string
---@field dtype string
---@field size integer bytes in an element
---@field align integer bytes, of every row
---@field width integer the elements in so many bytes
---@field planes Int
---@field rows Int
---@field columns integer
---@field offset Int in elements, as are the strides
---@field plane_stride Int
---@field row_stride Int
---@field interleaved boolean? of one plane: a TMA load takes rows from its two halves in turn
---@field names table<string, string>? what kernels call the last two and `rows`, if they get them as arguments

local matrix = {}

---A tensor of rank 3, or of rank 2, which is one plane.
---@param p Problem
---@param name string
---@return Matrix
function matrix.of(p, name)
    local tensor = p.tensors[name]
    local rank = #tensor.shape
    local rows, columns = tensor.shape[rank - 1], tensor.shape[rank] --[[@as integer]]
    local row_stride = rawget(p, name .. "_stride" .. rank - 2) or columns -- an estimate sees no strides
    return {
        of = tensor.spec.alias or name, dtype = tensor.dtype, size = tensor.size, align = tensor.align,
        width = tensor.width, planes = rank == 3 and tensor.shape[1] or 1, rows = rows, columns = columns, offset = 0,
        plane_stride = rank == 3 and (rawget(p, name .. "_stride0") or rows * columns) or 0, row_stride = row_stride,
    }
end

---One that fills a buffer.
---@param of string
---@param element string a dtype
---@param shape [Int, Int, integer] planes, rows and columns
---@param row_stride integer? if rows are padded
---@return Matrix
function matrix.in_buffer(of, element, shape, row_stride)
    local size = dtype.size[element]
    row_stride = row_stride or shape[3]
    local width = expr.pow2_factor(row_stride, 16 // size)
    return {
        of = of, dtype = element, size = size, align = width * size, width = width, offset = 0,
        planes = shape[1], rows = shape[2], columns = shape[3], plane_stride = shape[2] * row_stride,
        row_stride = row_stride,
    }
end

---The same, with some fields changed.
---@param m Matrix
---@param fields table
---@return Matrix
function matrix.with(m, fields) return setmetatable(fields, { __index = m }) end

---CUDA for a size or a stride.
---@param m Matrix
---@param field "planes"|"rows"|"plane_stride"|"row_stride"
---@return string
function matrix.spell(m, field) return m.names and m.names[field] or expr.cuda(m[field]) end

---CUDA for the address of a row.
---@param m Matrix
---@param plane string
---@param row string an i64
---@return string
function matrix.row(m, plane, row)
    local first = m.planes == 1 and m.of or ("%s + i64(%s) * %s"):format(m.of, plane, matrix.spell(m, "plane_stride"))
    return ("%s + %s * %s"):format(first, row, matrix.spell(m, "row_stride"))
end

---CUDA for a row's number, counted through the planes. A row past the end of its plane is past the end of all.
---@param m Matrix
---@param plane string an i64
---@param row string
---@return string
function matrix.stacked_row(m, plane, row)
    if m.planes == 1 then return row end
    local rows = matrix.spell(m, "rows")
    return ("(%s < %s ? %s * %s + %s : %s * %s)"):format(row, rows, plane, rows, row, matrix.spell(m, "planes"), rows)
end

---Declares a tensor map whose boxes are swizzled rows of 32, 64 or 128 bytes.
---@param plan Plan
---@param name string
---@param m Matrix
---@param box {planes: integer?, rows: integer, row_bytes: integer, tf32: boolean?}
function matrix.tensor_map(plan, name, m, box)
    if m.interleaved then -- a plane for each pair of rows
        local half = m.rows // 2
        m = matrix.with(m, { planes = half, rows = 2, plane_stride = m.row_stride, row_stride = half * m.row_stride })
        box = { planes = box.rows // 2, rows = 2, row_bytes = box.row_bytes, tf32 = box.tf32 }
    end
    plan:tensor_map(name, {
        of = m.of, offset = m.offset, shape = { m.planes, m.rows, m.columns },
        strides = { m.plane_stride, m.row_stride, 1 }, box = { box.planes or 1, box.rows, box.row_bytes // m.size },
        swizzle = box.row_bytes, tf32 = box.tf32,
    })
end

return matrix

import java.sql.DriverManager;
import java.sql.SQLException;

public class Orders {
    public static void main(String[] arguments) throws SQLException {
        try (var connection = DriverManager.getConnection(arguments[0], "anyone", null)) {
            var columns = connection.getMetaData().getColumns(null, "public", "orders", "%");
            while (columns.next()) System.out.print(columns.getString("COLUMN_NAME") + " ");
            var keys = connection.getMetaData().getPrimaryKeys(null, "public", "orders");
            while (keys.next()) System.out.print(keys.getString("PK_NAME") + " ");
            try {
                connection.createStatement().execute("DROP TABLE orders");
            } catch (SQLException error) {
                System.out.print(error.getSQLState() + " ");
            }
            connection.setAutoCommit(false);
            var insert = connection.prepareStatement("INSERT INTO orders VALUES (?, 'batch')");
            for (int id = 10; id < 20; id++) {
                insert.setInt(1, id);
                insert.addBatch();
            }
            insert.executeBatch();
            var select = connection.prepareStatement("SELECT id FROM orders");
            select.setFetchSize(5);
            int rowCount = 0;
            for (var rows = select.executeQuery(); rows.next(); ) rowCount++;
            connection.commit();
            System.out.println(rowCount);
        }
    }
}
